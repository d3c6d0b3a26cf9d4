// Each of the operator's commands, against a daemon with workers.

#include <csignal>

#include "tests/support/child_worker.h"
#include "tests/support/operator_test.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

constexpr uint64_t kBlock = 16 * 1024;  // Of kSmallModel.

class CliCommands : public OperatorTest {};
ON_BOTH_BACK_ENDS(CliCommands);

TEST_P(CliCommands, WorkersAndNamespacesShowWhoStoredAndHitWhat) {
  StartDaemon();
  EXPECT_THAT(Cli({"workers"}), Exits(0, "No worker is attached"));
  Worker chat = NewWorkerOf("chat", "llama");
  Worker other = NewWorkerOf("", "qwen");
  chat.Store(PromptKeys(1, 8));
  chat.Restore(PromptKeys(1, 32));
  other.Store(PromptKeys(1, 2));

  const Json workers = CliJson({"workers"})["workers"];
  ASSERT_EQ(workers.size(), 2);
  EXPECT_EQ(workers[0]["pid"], getpid());
  EXPECT_EQ(workers[0]["loaded_bytes"], 8 * kBlock);
  EXPECT_EQ(workers[1]["tenant"], "default");
  EXPECT_THAT(Cli({"workers"}).output, ContainsRegex("1  chat +llama .* 128 KiB +128 KiB +0\n"));

  const Json namespaces = CliJson({"namespaces"})["namespaces"];
  EXPECT_EQ(namespaces[0]["id"], workers[0]["namespace_id"]);
  EXPECT_EQ(namespaces[1]["used_bytes"], 2 * kBlock);
  const std::string table = Cli({"namespaces"}).output;
  EXPECT_THAT(table, ContainsRegex("chat +llama +1 +1 +8 +128 KiB +0 B +128 KiB +25.0%"));
  EXPECT_THAT(table, ContainsRegex("default +qwen .* never"));
}

TEST_P(CliCommands, AWorkersTextStaysText) {
  StartDaemon("16MiB", "log.level: debug");
  const std::string text = "a\x1b[2J\n\xc2\x9b{}\"";
  Worker worker = NewWorkerOf(text, text);
  worker.Store(PromptKeys(1, 1));
  EXPECT_EQ(Cli({"quota", text, "1MiB"}).code, 0);
  EXPECT_EQ(CliJson({"workers"})["workers"][0]["model"], text);
  for (const Arguments& command : std::vector<Arguments>{{"workers"},
                                                         {"workers", "--json"},
                                                         {"namespaces"},
                                                         {"status"},
                                                         {"quota"},
                                                         {"top", "--count=1", "--interval=1ms"},
                                                         {"purge", text}}) {
    const Result result = Cli(command);
    const char* const shown = command[0] == "top" ? "{}" : "[2J\\n";  // It keeps a name's end.
    EXPECT_THAT(result.output + result.errors, HasSubstr(shown)) << command[0];
    EXPECT_THAT(result.output + result.errors + daemon().process().errors(),
                Not(ContainsRegex("\x1b|\xc2\x9b")));
  }
}

TEST_P(CliCommands, TopShowsRatesAndFill) {
  StartDaemon();
  Worker worker = NewWorker();
  worker.Store(PromptKeys(1, 64));
  const auto top = StartProgram(
      {"kvdepot", "--socket", socket(), "top", "--json", "--interval", "100ms", "--count", "5"});
  while (!top->Wait(absl::ZeroDuration())) worker.Restore(PromptKeys(1, 128));
  const std::vector<Json> frames = JsonLines(top->output());
  ASSERT_EQ(frames.size(), 5);
  const Json busiest = *std::ranges::max_element(
      frames, {}, [](const Json& frame) -> uint64_t { return frame["lookup_tokens_per_second"]; });
  EXPECT_NEAR(busiest["hit_rate"], 0.5, 0.25);
  EXPECT_GT(busiest["namespaces"][0]["loaded_bytes_per_second"], 0);
  EXPECT_EQ(busiest["stored_bytes_per_second"], 0);

  EXPECT_THAT(Cli({"top", "--interval", "10ms", "--count", "1"}).output,
              ContainsRegex("host +\\[#\\.{23}\\] +1M +16M +6.2%"));
}

TEST_P(CliCommands, PurgeAsksFirstAndDropsOnlyWhatIsNamed) {
  StartDaemon();
  std::array workers = {NewWorkerOf("a", "llama"), NewWorkerOf("a", "qwen"),
                        NewWorkerOf("b", "llama"), NewWorkerOf("c", "gemma"),
                        NewWorkerOf("c", "phi")};
  const std::vector<Key> keys = PromptKeys(1, 4);
  for (Worker& worker : workers) worker.Store(keys);
  const auto hits = [&] {
    std::string digits;
    for (Worker& worker : workers) digits += std::to_string(worker.Restore(keys));
    return digits;
  };
  const auto answer = [&](const char* line) {
    return RunScript(R"(echo "$1" | kvdepot --socket "$2" purge qwen)", {line, socket()});
  };

  EXPECT_THAT(Cli({"purge", "--all"}), Exits(1, "nothing was purged"));
  EXPECT_THAT(answer("n"), Exits(1, "Purge 1 namespace, in every tier? [y/N]"));
  EXPECT_THAT(Cli({"purge", "--yes"}), Exits(2, "name a namespace"));
  EXPECT_THAT(Cli({"purge", "--yes", "--tenant", ""}), testing::Field(&Result::code, 2));
  EXPECT_THAT(Cli({"purge", "--yes", "lama"}), Exits(1, R"(did you mean "llama"?)"));
  EXPECT_EQ(hits(), "44444");
  EXPECT_THAT(answer("y"), Exits(0, "Purged 4 objects (64 KiB)"));
  EXPECT_EQ(hits(), "40444");
  EXPECT_EQ(CliJson({"purge", "-y", "llama", "--tenant", "b"})["objects"], 4);
  EXPECT_EQ(hits(), "40044");
  EXPECT_EQ(CliJson({"purge", "-y", "--tenant", "c"})["bytes"], 8 * kBlock);
  EXPECT_EQ(hits(), "40000");
  workers[1].Store(keys);
  const std::string id = CliJson({"workers"})["workers"][0]["namespace_id"];
  EXPECT_EQ(Cli({"purge", "-y", id.substr(0, 8)}).code, 0);
  EXPECT_EQ(hits(), "04000");
  EXPECT_EQ(Cli({"purge", "-y", "--all"}).code, 0);
  EXPECT_EQ(hits(), "00000");
  EXPECT_EQ(Status().host_pool().used_bytes(), 0);
}

// Failure case 30.
TEST_P(CliCommands, NothingThatWasStoredOrBeingStoredOutlivesAPurge) {
  StartDaemon();
  Worker bystander = NewWorkerOf("", "other");
  Worker worker = NewWorker();
  bystander.Store(PromptKeys(1, 8));
  worker.Store(PromptKeys(1, 8));
  const Hit leased = worker.client().Lookup(PromptKeys(1, 8)).get();

  RawClient late(socket(), worker.kv().Options());
  Must(late.Attach());
  v1::Transfer transfer = late.TransferOf(PromptKeys(2, 8), Range(0, 8));
  late.HoldBack(transfer);
  auto stored = InBackground([&] { return late.Store(transfer); });
  ASSERT_TRUE(BecomesPending(1));

  EXPECT_EQ(CliJson({"purge", "--yes", "pretend"})["objects"], 8);
  late.Signal(transfer);
  EXPECT_EQ(Must(stored.get()).shed_objects(), 8);
  const Ids blocks = Range(0, 8);
  EXPECT_THAT(
      worker.client().Load({PromptKeys(1, 8), {Blocks{blocks}}, leased.lease}).Wait().status,
      FailsWith(StatusCode::kNotFound, "not cached"));
  EXPECT_EQ(worker.HitChunks(PromptKeys(1, 8)) + worker.HitChunks(PromptKeys(2, 8)), 0);
  EXPECT_EQ(bystander.Restore(PromptKeys(1, 8)), 8);
  EXPECT_TRUE(Eventually([&] { return Status().host_pool().used_bytes() == 8 * kBlock; }));
  worker.Store(PromptKeys(1, 8));
  EXPECT_EQ(worker.Restore(PromptKeys(1, 8)), 8);
}

TEST_P(CliCommands, APurgeAmidStoresLeavesNoneThatHadEnded) {
  StartDaemon("64MiB");
  Worker worker = NewWorker();
  std::atomic<uint64_t> ended = 0;
  std::atomic<bool> stop = false;
  auto stores = InBackground([&] {
    for (; !stop && ended < 2000; ++ended) worker.Store(PromptKeys(ended, 2));
  });
  ASSERT_TRUE(Eventually([&] { return ended > 20; }));
  const uint64_t before = ended;
  EXPECT_EQ(Cli({"purge", "--yes", "--all"}).code, 0);
  const uint64_t after = ended + 1;
  stop = true;
  stores.get();
  for (uint64_t prompt = 0; prompt < before; ++prompt)
    EXPECT_EQ(worker.HitChunks(PromptKeys(prompt, 2)), 0);
  for (uint64_t prompt = after; prompt < ended; ++prompt)
    EXPECT_EQ(worker.Restore(PromptKeys(prompt, 2)), 2);
}

TEST_P(CliCommands, APinKeepsWhatIsCachedNowUntilItIsLifted) {
  StartDaemon("1MiB", "host_pool.eviction: lru");  // Under which a flood evicts everything.
  Worker worker = NewWorker();
  const auto flood = [&](uint64_t first) {
    for (uint64_t prompt = first; prompt < first + 8; ++prompt)
      worker.Store(PromptKeys(prompt, 16));
  };
  worker.Store(PromptKeys(0, 16));
  EXPECT_THAT(Cli({"pin", "pretend"}), Exits(0, "Pinned 16 objects"));
  flood(1);
  EXPECT_EQ(worker.HitChunks(PromptKeys(1, 16)), 0);
  EXPECT_EQ(worker.Restore(PromptKeys(0, 16)), 16);
  EXPECT_EQ(CliJson({"namespaces"})["namespaces"][0]["pinned_bytes"], 16 * kBlock);

  EXPECT_THAT(Cli({"pin", "--all"}), Exits(1, "1 MiB would be pinned in a host pool of 1 MiB"));
  EXPECT_EQ(Cli({"unpin", "--all"}).code, 0);
  flood(10);
  EXPECT_EQ(worker.HitChunks(PromptKeys(0, 16)), 0);

  EXPECT_EQ(Cli({"purge", "-y", "--all"}).code, 0);
  worker.Store(PromptKeys(0, 16));
  EXPECT_EQ(Cli({"pin", "--all"}).code, 0);
  EXPECT_EQ(Cli({"purge", "-y", "--all"}).code, 0);
  EXPECT_EQ(Status().host_pool().used_bytes(), 0);
}

TEST_P(CliCommands, ATenantAtItsQuotaEvictsItselfAndNobodyElse) {
  StartDaemon("1MiB", "tenants: {greedy: {quota: 512KiB}, modest: }");
  Worker modest = NewWorkerOf("modest");
  Worker greedy = NewWorkerOf("greedy");
  modest.Store(PromptKeys(0, 32));
  for (uint64_t prompt = 0; prompt < 10; ++prompt)
    EXPECT_EQ(greedy.Store(PromptKeys(prompt, 16)).shed_objects, 0);
  EXPECT_EQ(greedy.Store(PromptKeys(10, 40)).shed_objects, 8);
  EXPECT_EQ(greedy.Restore(PromptKeys(10, 40)), 32);
  EXPECT_EQ(modest.Restore(PromptKeys(0, 32)), 32);
  EXPECT_THAT(Cli({"quota"}).output,
              ContainsRegex("greedy +512 KiB +512 KiB +100.0%\nmodest +512 KiB +none"));

  EXPECT_EQ(CliJson({"quota", "modest", "128 KiB"})["tenants"][0]["used_bytes"], 8 * kBlock);
  EXPECT_EQ(modest.Restore(PromptKeys(0, 32)), 8);
  EXPECT_EQ(CliJson({"quota", "greedy", "none"})["tenants"][0]["quota_bytes"], nullptr);
  EXPECT_EQ(greedy.Store(PromptKeys(10, 40)).stored_objects, 8);
  EXPECT_THAT(Cli({"quota", "greedy", "16"}), Exits(2, "has no unit"));
  EXPECT_THAT(Cli({"quota", "gredy", "1G"}), Exits(1, R"(did you mean "greedy"?)"));
}

TEST_P(CliCommands, FlushWaitsForTheStoresUnderWayAndShowsIt) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 8);
  RawClient raw(socket(), worker.kv().Options());
  Must(raw.Attach());
  v1::Transfer transfer = raw.TransferOf(PromptKeys(1, 8), Range(0, 8));
  raw.HoldBack(transfer);
  [[maybe_unused]] const auto stored = InBackground([&] { return raw.Store(transfer); });
  ASSERT_TRUE(BecomesPending(1));

  EXPECT_THAT(Cli({"flush", "--timeout", "100ms"}), Exits(1, "still flushing after 100ms"));
  const auto flush = StartProgram({"kvdepot", "--socket", socket(), "flush"});
  EXPECT_TRUE(Eventually([&] { return flush->errors().starts_with("flushing: waiting for 1 "); }));
  raw.Signal(transfer);
  EXPECT_THAT(Finish(*flush), Exits(0, "Flushed"));
  EXPECT_EQ(Holdings().objects(), 8);
}

TEST_P(CliCommands, ADrainKeepsItsPromisesAndMakesNoNewOnes) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  worker.Store(keys);
  const Hit hit = worker.client().Lookup(keys).get();
  EXPECT_THAT(Cli({"health"}), Exits(0, "ready"));

  const auto drain = StartProgram({"kvdepot", "--socket", socket(), "drain"});
  ASSERT_TRUE(Eventually([&] { return drain->errors().starts_with("draining: waiting for 1 "); }));
  EXPECT_THAT(Cli({"health"}), Exits(1, "kvdepot resume"));
  EXPECT_THAT(Cli({"health", "--live"}), Exits(0, "draining"));
  EXPECT_EQ(worker.HitChunks(keys), 0);
  EXPECT_EQ(worker.Store(PromptKeys(2, 8)).shed_objects, 8);
  const Ids blocks = Range(0, 8);
  EXPECT_OK(worker.client().Load({keys, {Blocks{blocks}}, hit.lease}).Wait().status);
  EXPECT_OK(worker.Verify(keys, blocks));
  EXPECT_THAT(Finish(*drain), Exits(0, "Drained"));

  EXPECT_EQ(Cli({"resume"}).code, 0);
  EXPECT_EQ(worker.Restore(keys), 8);
}

TEST_P(CliCommands, DetachFreesWhatAFrozenWorkerHolds) {
  StartDaemon();
  const auto child = StartChildWorker(backend(), socket(), "idle");
  child->Signal(SIGSTOP);
  EXPECT_EQ(Holdings().leases(), 1);
  const Json worker = CliJson({"workers"})["workers"][0];
  EXPECT_EQ(worker["pid"], child->pid());
  EXPECT_THAT(Cli({"detach", "99"}), Exits(1, "there is no worker 99"));
  EXPECT_EQ(Cli({"detach", worker["id"].dump()}).code, 0);
  EXPECT_EQ(Holdings().leases() + Holdings().mapped_bytes() + Holdings().workers(), 0);

  child->Signal(SIGCONT);
  EXPECT_TRUE(Eventually([&] { return Holdings().workers() == 1; }));
}

TEST_P(CliCommands, TheLogLevelChangesWhileItRuns) {
  StartDaemon();
  Worker worker = NewWorker();
  worker.HitChunks(PromptKeys(1, 3));
  EXPECT_EQ(Cli({"log-level"}).output, "info\n");
  EXPECT_EQ(CliJson({"log-level", "DEBUG"})["level"], "debug");
  worker.HitChunks(PromptKeys(1, 5));
  EXPECT_THAT(daemon().process().errors(), HasSubstr("hit 0 of 5 chunks"));
  EXPECT_THAT(daemon().process().errors(), Not(HasSubstr("hit 0 of 3 chunks")));
  EXPECT_THAT(Cli({"log-level", "loud"}), Exits(2, "is not debug, info, warning or error"));
}

// Failure case 32.
TEST_P(CliCommands, StatusTellsOfANamespaceThatIsWrittenAndNeverHit) {
  StartDaemon();
  Worker worker = NewWorkerOf("", "salted-per-process");
  for (uint64_t prompt = 0; prompt < 100; ++prompt) {
    ASSERT_EQ(Status().warnings_size(), 0);
    worker.HitChunks(PromptKeys(prompt, 1));
    worker.Store(PromptKeys(prompt, 1));
  }
  EXPECT_THAT(Cli({"status"}),
              Exits(0, R"(("salted-per-process") has stored 1.6 MiB and never been hit)"));
  worker.Restore(PromptKeys(99, 1));
  EXPECT_EQ(CliJson({"status"})["warnings"].size(), 0);
}

TEST_P(CliCommands, StatusTellsSoonerOnceANamespaceHasFilledThePoolUnhit) {
  StartDaemon("2MiB");
  Worker worker = NewWorker();
  for (uint64_t prompt = 0; prompt < 4; ++prompt) {
    ASSERT_EQ(Status().warnings_size(), 0);
    worker.Store(PromptKeys(prompt, 32));
  }
  EXPECT_THAT(Cli({"status"}), Exits(0, "has stored 2 MiB and never been hit"));
}

TEST_P(CliCommands, StatusAndTheLogTellOfAPoolThatIsSmallerThanTheWorkersKv) {
  StartDaemon("16MiB");
  const Worker first = NewWorker(kLargeModel, 8);
  EXPECT_EQ(Status().warnings_size(), 0);
  Worker second = NewWorker(kLargeModel, 12);
  const std::string warning = "the host pool of 16 MiB is smaller than the 2";
  EXPECT_THAT(Cli({"status"}), Exits(0, warning));
  EXPECT_THAT(daemon().process().errors(), HasSubstr(warning));
  second.Detach();
  EXPECT_EQ(Status().warnings_size(), 0);
}

TEST_P(CliCommands, ConfigShowGivesEffectiveValuesAndNoSecret) {
  const std::string secret = "0123456789abcdef";
  StartDaemon("16 Mi", "access.admin_token: " + secret + "\ntenants: {a: {token: " + secret + "}}");
  const std::string file = daemon().folder() / "settings.yaml";
  for (const Result& result : {Cli({"config", "show"}), Cli({"config", "show", file})}) {
    EXPECT_THAT(result.output, ContainsRegex("host_pool.size +16 MiB +\".*\", line 1\n"));
    EXPECT_THAT(result.output, ContainsRegex("lease_time +30s +default\n"));
    EXPECT_THAT(result.output, ContainsRegex("tenants.a.token +\\(hidden\\)"));
    EXPECT_THAT(result.output, Not(HasSubstr(secret)));
  }
  EXPECT_EQ(CliJson({"config", "show"})["settings"][0],
            Json({{"key", "socket"}, {"value", socket()}, {"origin", "--socket"}}));
}

TEST_P(CliCommands, DoctorAndVersionAskTheDaemonIfThereIsOne) {
  PrepareDaemon("16MiB", "gpu_pool.staging_size: 100MiB");
  EXPECT_EQ(CliJson({"version"})["daemon_version"], nullptr);
  EXPECT_THAT(Cli({"doctor"}), Exits(0, "must leave about 564 MiB free"));
  Must(daemon().Start());
  EXPECT_EQ(CliJson({"version"})["daemon_version"], KVDEPOT_VERSION);

  const Json report = CliJson({"doctor"});
  EXPECT_EQ(report["gpu_bytes_to_leave"].get<uint64_t>() >> 20, 400);
  std::map<std::string, std::string> results;
  for (const Json& finding : report["findings"]) results[finding["check"]] = finding["result"];
  EXPECT_EQ(results["host IPC"] + results["memory"] + results["socket"], "okokok");
  EXPECT_EQ(results["driver"], harness::FindGpu().ok() ? "ok" : "warning");
  EXPECT_EQ(results["CUDA IPC"], harness::FindGpu().ok() ? "ok" : "");
  EXPECT_EQ(Holdings().objects() + Status().gpus_size(), 0);
}

TEST(CliWithoutADaemon, GpusThatCannotBeUsedShowInTheLogTheStatusAndTheDoctor) {
  const auto scratch = Must(harness::PrivateDaemon::Create("host_pool.size: 16MiB"));
  const auto run = [&](const std::string& visible) {
    return RunScript(
               R"(
        export LD_LIBRARY_PATH=$1 KVDEPOT_SOCKET=$2/kv.sock CUDA_VISIBLE_DEVICES=$3
        kvdepot doctor | grep driver
        kvdepotd --host-pool-size 16MiB 2>"$2/log" &
        kvdepot health --wait 1m && kvdepot status
        kill $! && wait && cat "$2/log")",
               {harness::ProgramPath("../share/kvdepot/old-driver"), scratch->folder(), visible})
        .output;
  };
  const std::string text = run("0");
  for (const std::string start : {"driver +failed", "warning", "error"}) {
    EXPECT_THAT(
        text,
        testing::ContainsRegex(
            start +
            "[^\n]*GPUs cannot be used[^\n]*(supports CUDA 12.4.*install driver 5|without CUDA)"));
  }
  EXPECT_THAT(run(""), testing::Not(testing::HasSubstr("cannot be used")));
}

TEST(CliWithoutADaemon, DoctorNamesEachFaultAndItsFix) {
  const auto scratch = Must(harness::PrivateDaemon::Create(
      "host_pool.size: 900TiB\ngpu_pool.reserve: GPU-0\nsocket: settings.yaml/kv.sock"));
  const Result result = RunScript(R"(ulimit -n 1000; kvdepot doctor --config "$1")",
                                  {scratch->folder() / "settings.yaml"});
  EXPECT_THAT(result, Exits(1, "3 checks failed"));
  EXPECT_THAT(result.output, ContainsRegex("memory +failed .*\n +fix: lower host_pool.size"));
  EXPECT_THAT(result.output, ContainsRegex("open files +warning +up to 1000"));
}

TEST(CliWithoutADaemon, DoctorChecksThePoolsFolderWithoutMakingIt) {
  const auto doctor = [](const std::string& path, const char* size) {
    return RunScript(R"(printf 'host_pool.path: %s\nhost_pool.size: %s' "$1" "$2" |
                        kvdepot doctor --config /dev/stdin | grep 'pool folder')",
                     {path, size})
        .output;
  };
  const std::string path = "/dev/shm/kvdepot-doctor-" + std::to_string(getpid());
  EXPECT_THAT(doctor(path + "/", "8MiB"), ContainsRegex("ok .* has room for a pool of 8 MiB"));
  EXPECT_THAT(doctor(path, "900TiB"), ContainsRegex("failed .* the pool needs 900.0 TiB"));
  EXPECT_THAT(doctor(path + "/below", "8MiB"), ContainsRegex("failed +cannot write in .*make it"));
  EXPECT_THAT(doctor("/proc", "8MiB"), ContainsRegex("failed .*(neither on tmpfs|cannot write)"));
  EXPECT_FALSE(std::filesystem::exists(path));
}

TEST(CliWithoutADaemon, ConfigCheckRefusesWhatTheDaemonWould) {
  const auto scratch = Must(harness::PrivateDaemon::Create("\nlease_tme: 5s"));
  const std::string file = scratch->folder() / "settings.yaml";
  const std::string error = R"(line 2: "lease_tme" is not a setting; did you mean lease_time?)";
  EXPECT_THAT(RunProgram({"kvdepot", "config", "check", file}), Exits(2, error));
  EXPECT_THAT(RunProgram({"kvdepotd", "--config", file}), Exits(2, error));
  EXPECT_EQ(Json::parse(RunProgram({"kvdepot", "config", "check", file, "--json"}).output)["valid"],
            false);
  EXPECT_THAT(RunScript("echo 'host_pool.size: 900TiB' | kvdepot config check /dev/stdin"),
              Exits(0, "warning: on this machine, a host pool of 900 TiB"));
}

TEST(CliWithoutADaemon, EveryExampleFileIsValid) {
  const auto scratch = Must(harness::PrivateDaemon::Create(""));
  MakeSecrets(scratch->folder());
  int examples = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(harness::ProgramPath("../share/kvdepot"))) {
    if (entry.path().extension() != ".yaml") continue;
    const std::filesystem::path copy = scratch->folder() / entry.path().filename();
    std::filesystem::copy(entry, copy);
    EXPECT_THAT(RunProgram({"kvdepot", "config", "check", copy}), Exits(0, "is valid"));
    ++examples;
  }
  EXPECT_GE(examples, 3);
}

TEST(CliWithoutADaemon, EachCommandHasExamplesAndSaysWhereItLooked) {
  const auto scratch = Must(harness::PrivateDaemon::Create(""));
  for (const std::string command : {"status", "health", "top", "workers", "namespaces", "events",
                                    "purge --all", "pin --all", "unpin --all", "quota", "flush",
                                    "drain", "resume", "detach 1", "log-level", "config show"}) {
    const std::string script = "kvdepot " + command + " \"$@\"";
    EXPECT_THAT(RunScript(script, {"--socket", scratch->socket()}),
                Exits(3, "no daemon at \"" + scratch->socket() + "\"; start one with `kvdepotd`"));
    const Result help = RunScript(script, {"--help"});
    EXPECT_EQ(help.code, 0);
    // Newer releases of CLI11 drop the indentation.
    EXPECT_THAT(help.output,
                testing::ContainsRegex("Examples:\n *kvdepot " + command.substr(0, 3)));
  }
}

}  // namespace
}  // namespace kvdepot::test
