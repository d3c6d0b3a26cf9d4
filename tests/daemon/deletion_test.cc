// Purges by model and salt, erasure, the maximum age, and purges that reach other daemons.

#include <absl/time/clock.h>

#include <fstream>
#include <sstream>

#include "client/harness/memory_folder.h"
#include "tests/support/lower_tier_test.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;
using testing::Not;

inline constexpr Target kHostOnly{"host", Backend::kCpu, "auto"};
inline constexpr Target kOneDisk{"disk", Backend::kCpu, "auto"};
inline constexpr Target kTwoDisks{"disks", Backend::kCpu, "auto"};
inline constexpr Target kOneServer{"cluster", Backend::kCpu, "auto"};

// Returns some of the bytes that it has stored.
std::string StoreSalted(Worker& worker, uint64_t prompt, const std::string& salt) {
  const std::vector<Key> keys = PromptKeys(prompt, 8);
  const Ids blocks = Range(0, 8);
  Must(worker.Fill(keys, blocks));
  Must(worker.client()
           .Store({.keys = keys, .addresses = {Blocks{blocks}}, .salt = salt})
           .Wait()
           .status);
  return {reinterpret_cast<const char*>(worker.kv().memory().bytes().data()), 32};
}

uint32_t HitSalted(Worker& worker, uint64_t prompt, const std::string& salt) {
  const Hit hit = worker.client().Lookup(PromptKeys(prompt, 8), {.salt = salt}).get();
  Must(hit.status);
  worker.client().Release(hit.lease);
  return hit.chunks;
}

bool HasBytes(const std::filesystem::path& folder, const std::string& bytes) {
  if (!std::filesystem::exists(folder)) return false;
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder)) {
    std::ostringstream all;
    if (file.is_regular_file()) all << std::ifstream(file.path()).rdbuf();
    if (all.view().find(bytes) != std::string::npos) return true;
  }
  return false;
}

bool HasBytes(PrivateServer& server, const std::string& bytes) {
  return std::ranges::any_of(Must(server.Call({"KEYS", "*"})), [&](const std::string& key) {
    return Must(server.Call({"GET", key})).at(0).find(bytes) != std::string::npos;
  });
}

// The one place where the cache outlasts the daemon is the parameter.
class TiersDeletion : public LowerTierTest {
 protected:
  std::string Tier() {
    const std::string name = GetParam().name;
    if (name == "host") return fmt::format("host_pool.path: {}\n", pool_.path().string());
    if (name == "cluster") return OnCluster();
    return fmt::format("disk: {{path: [{}], size: 8MiB}}\n", name == "disk" ? "a" : "a, b");
  }
  bool IsLeft(const std::string& bytes) {
    return HasBytes(daemon().folder(), bytes) || HasBytes(pool_.path(), bytes) ||
           (server_ && HasBytes(*server_, bytes));
  }

  harness::MemoryFolder pool_;
};
INSTANTIATE_TEST_SUITE_P(, TiersDeletion,
                         testing::Values(kHostOnly, kOneDisk, kTwoDisks, kOneServer),
                         testing::PrintToStringParamName());

TEST_P(TiersDeletion, APurgeOfAModelReachesEveryTenantAndRevisionAfterARestart) {
  StartDaemon("16MiB", Tier());
  const auto worker_of = [&](const char* tenant, const char* revision) {
    return NewWorker(kSmallModel, 64, [&](ClientOptions& options) {
      options.tenant = tenant;
      options.name_space.revision = revision;
      options.display_name = "org/Model";
    });
  };
  const std::array<std::pair<const char*, const char*>, 3> identities = {
      {{"a", "1"}, {"a", "2"}, {"b", "1"}}};
  for (const auto& [tenant, revision] : identities)
    worker_of(tenant, revision).Store(PromptKeys(1, 8));
  NewWorkerOf("a", "other").Store(PromptKeys(1, 8));
  Restart();

  EXPECT_EQ(CliJson({"namespaces"})["namespaces"].size(), 4);
  EXPECT_EQ(worker_of("a", "1").Restore(PromptKeys(1, 8)), 8);
  EXPECT_THAT(Cli({"purge", "org/model", "--yes"}), Exits(1, R"(did you mean "org/Model"?)"));
  EXPECT_THAT(Cli({"purge", "org/Model", "--yes"}), Exits(0, "in 3 namespaces"));
  EXPECT_THAT(Cli({"namespaces"}).output, Not(HasSubstr("org/Model")));
  Restart(SIGKILL);
  for (const auto& [tenant, revision] : identities)
    EXPECT_EQ(worker_of(tenant, revision).Restore(PromptKeys(1, 8)), 0);
  EXPECT_EQ(NewWorkerOf("a", "other").Restore(PromptKeys(1, 8)), 8);

  worker_of("a", "1").Store(PromptKeys(2, 8));
  Restart();
  EXPECT_EQ(worker_of("a", "1").Restore(PromptKeys(2, 8)), 8);
}

TEST_P(TiersDeletion, APurgeOfASaltTakesOnlyThatUsersPromptsAndADryRunNone) {
  StartDaemon("16MiB", Tier());
  for (const char* const tenant : {"a", "b"}) {
    Worker worker = NewWorkerOf(tenant);
    StoreSalted(worker, 1, "alice");
    StoreSalted(worker, 2, "bob");
    StoreSalted(worker, 3, "");
  }
  Flush();
  const Json counted = CliJson({"purge", "--salt", "alice", "--dry-run"});
  EXPECT_EQ(counted["objects"], 16);
  for (const Json& tier : counted["tiers"]) EXPECT_EQ(tier["objects"], 16);
  EXPECT_THAT(Cli({"purge", "--salt", "alice", "--tenant", "a", "--yes"}),
              Exits(0, "Purged 8 objects"));
  EXPECT_THAT(daemon().process().errors(), Not(HasSubstr("alice")));

  for (int life = 0; life < 2; ++life) {
    Restart(SIGKILL);
    Worker a = NewWorkerOf("a");
    Worker b = NewWorkerOf("b");
    EXPECT_EQ(HitSalted(a, 1, "alice"), life == 0 ? 0 : 8);
    EXPECT_EQ(HitSalted(a, 2, "bob") + HitSalted(a, 3, "") + HitSalted(b, 1, "alice"), 24);
    StoreSalted(a, 1, "alice");
    Flush();
  }
}

TEST_P(TiersDeletion, AnErasureLeavesNoByteEvenOfWhatWasEvictedOrPurgedBefore) {
  StartDaemon("2MiB", Tier() + "tenants: {default: {quota: 256KiB}, kept: {}}");
  Worker worker = NewWorker();
  Worker kept = NewWorkerOf("kept");
  const std::string kept_bytes = StoreSalted(kept, 9, "bob");
  std::vector<std::string> planted;
  for (const uint64_t prompt : {1, 2}) planted.push_back(StoreSalted(worker, prompt, "alice"));
  Flush();
  ASSERT_THAT(Cli({"quota", "default", "128KiB"}), Exits(0, ""));
  ASSERT_THAT(Cli({"purge", "--salt", "alice", "--yes"}), Exits(0, ""));
  for (const std::string& bytes : planted) ASSERT_TRUE(IsLeft(bytes));

  EXPECT_THAT(Cli({"purge", "--salt", "alice", "--erase", "--yes"}),
              Exits(0, "The bytes are overwritten"));
  for (const std::string& bytes : planted) EXPECT_FALSE(IsLeft(bytes));
  kept.Detach();
  Restart(SIGKILL);
  kept.Attach(socket(), [](ClientOptions& options) { options.tenant = "kept"; });
  EXPECT_EQ(kept.Restore(PromptKeys(9, 8)), 8);
  EXPECT_THAT(Cli({"purge", "pretend", "--erase", "--yes"}), Exits(0, ""));
  EXPECT_FALSE(IsLeft(kept_bytes));
}

TEST_P(TiersDeletion, AnErasureLeavesNoByteOfWhatARestartWithASmallerPoolDropped) {
  StartDaemon("2MiB", Tier());
  std::vector<std::string> planted(14);
  for (size_t prompt = 0; prompt < planted.size(); ++prompt) {
    Worker worker = NewWorker();
    planted[prompt] = StoreSalted(worker, prompt, "");
  }
  Flush();
  ASSERT_TRUE(IsLeft(planted.back()));
  std::ofstream(daemon().folder() / "settings.yaml") << "host_pool.size: 1MiB\n" << Tier();
  Restart();
  EXPECT_THAT(Cli({"purge", "--all", "--erase", "--yes"}), Exits(0, ""));
  for (const std::string& bytes : planted) EXPECT_FALSE(IsLeft(bytes));
}

TEST_P(TiersDeletion, AMaximumAgeCountsFromTheStoreThroughHitsAndRestarts) {
  StartDaemon("16MiB", Tier() + "max_age: 1d\ntenants: {brief: {max_age: 4s}, default: {}}");
  NewWorker().Store(PromptKeys(1, 8));
  NewWorkerOf("brief").Store(PromptKeys(1, 8));
  const absl::Time stored = absl::Now();
  Restart();
  NewWorkerOf("brief").Restore(PromptKeys(1, 8));
  absl::SleepFor(stored + absl::Seconds(4) - absl::Now());
  for (int life = 0; life < 2; ++life) {
    EXPECT_EQ(NewWorkerOf("brief").Restore(PromptKeys(1, 8)), 0);
    EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 8)), 8);
    EXPECT_TRUE(Eventually([&] { return Holdings().objects() == 8; }));
    Restart();
  }

  // A new store replaces the old copies.
  EXPECT_EQ(NewWorkerOf("brief").Store(PromptKeys(1, 8)).stored_objects, 8);
  RestartWith(Tier() + "max_age: 4s");
  EXPECT_EQ(NewWorkerOf("brief").Restore(PromptKeys(1, 8)), 8);
}

class TiersPurges : public LowerTierTest {};
ON_THE_HOST(TiersPurges);

TEST_P(TiersPurges, TheyReachADaemonThatRunsAndOneThatWasStopped) {
  StartDaemon("16MiB", OnCluster());
  const std::string settings = OnCluster() + "disk: {path: disk, size: 8MiB}";
  Peer running(settings);
  Peer stopped(settings);
  std::string bytes;
  for (Peer* const peer : {&running, &stopped}) {
    bytes = StoreSalted(peer->worker, 1, "alice");
    StoreSalted(peer->worker, 2, "bob");
    ASSERT_THAT(peer->Cli("flush"), Exits(0, ""));
  }
  stopped.daemon->process().Signal(SIGKILL);
  EXPECT_TRUE(
      Eventually([&] { return Cli({"namespaces"}).output.find("cluster") != std::string::npos; }));

  ASSERT_THAT(Cli({"purge", "--salt", "alice", "--erase", "--yes"}), Exits(0, ""));
  EXPECT_EQ(HitSalted(running.worker, 1, "alice"), 0);
  EXPECT_EQ(HitSalted(running.worker, 2, "bob"), 8);
  // The cluster loses its log, and the daemons that run give it back.
  Must(server_->Restart());
  ASSERT_TRUE(
      Eventually([&] { return !Must(server_->Call({"GET", "kvdepot:{tokens}:purges"})).empty(); }));
  Must(stopped.daemon->Start());
  stopped.worker.Attach(stopped.daemon->socket());
  EXPECT_EQ(HitSalted(stopped.worker, 1, "alice"), 0);
  EXPECT_EQ(HitSalted(stopped.worker, 2, "bob"), 8);
  for (const Peer* const peer : {&running, &stopped}) {
    EXPECT_TRUE(Eventually([&] { return !HasBytes(peer->daemon->folder(), bytes); }));
  }

  ASSERT_THAT(Cli({"purge", "--tenant", "default", "--yes"}), Exits(0, ""));
  for (Peer* const peer : {&running, &stopped}) EXPECT_EQ(HitSalted(peer->worker, 2, "bob"), 0);
  // An old purge is not applied again.
  StoreSalted(stopped.worker, 3, "alice");
  ASSERT_THAT(stopped.Cli("flush"), Exits(0, ""));
  Must(stopped.daemon->Start());
  stopped.worker.Attach(stopped.daemon->socket());
  EXPECT_EQ(stopped.worker.client().Lookup(PromptKeys(3, 8), {.salt = "alice"}).get().disk_chunks,
            8);
}

TEST_P(TiersPurges, OneThatFailsWhileTheClusterIsDownCanBeRepeated) {
  StartDaemon("16MiB", OnCluster());
  NewWorker().Store(PromptKeys(1, 8));
  Flush();
  server_->process().Signal(SIGSTOP);
  EXPECT_THAT(Cli({"purge", "pretend", "--yes"}), Exits(1, "purge again"));
  server_->process().Signal(SIGCONT);
  EXPECT_TRUE(Eventually([&] { return Cli({"purge", "pretend", "--yes"}).code == 0; }));
  EXPECT_EQ(Peer(OnCluster()).worker.Restore(PromptKeys(1, 8)), 0);
}

TEST_P(TiersPurges, WhatHasNoNameOrSaltOnDiskIsReachedAllTheSame) {
  StartDaemon("16MiB", kOnDisk);
  for (const char* const model : {"first", "second"})
    NewWorkerOf("", model).Store(PromptKeys(1, 8));
  Flush();
  std::filesystem::remove(daemon().folder() /
                          "disk/kvdepot.namespaces");  // As a release leaves it.
  Restart(SIGKILL);
  EXPECT_THAT(Cli({"namespaces"}).output,
              testing::ContainsRegex(R"(\? +\? +\? .* disk \(128 KiB\))"));
  EXPECT_THAT(Cli({"purge", "first", "--yes"}), Exits(0, "is known so far"));
  EXPECT_THAT(Cli({"purge", "--salt", "alice", "--yes"}), Exits(0, ""));
  Restart(SIGKILL);
  EXPECT_EQ(NewWorkerOf("", "first").Restore(PromptKeys(1, 8)), 0);
  Worker second = NewWorkerOf("", "second");
  EXPECT_EQ(HitSalted(second, 1, "alice"), 0);
  EXPECT_EQ(HitSalted(second, 1, "bob"), 8);

  second.Detach();
  std::ofstream(daemon().folder() / "disk/kvdepot.purges") << "{\"pur";
  Restart(SIGKILL);
  EXPECT_THAT(daemon().process().errors(), HasSubstr("the record of its purges is lost"));
  EXPECT_EQ(NewWorkerOf("", "first").Restore(PromptKeys(1, 8)), 0);
}

TEST_P(TiersPurges, ASaltsLeaseAndStoreUnderWayEndWithIt) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  const Ids blocks = Range(0, 8);
  StoreSalted(worker, 1, "alice");
  const Hit hit = worker.client().Lookup(keys).get();
  RawClient raw(socket(), worker.kv().Options());
  Must(raw.Attach());
  v1::StoreRequest store;
  *store.mutable_transfer() = raw.TransferOf(PromptKeys(2, 8), blocks);
  store.set_salt("alice");
  raw.HoldBack(*store.mutable_transfer());
  auto stored = InBackground([&] { return raw.Call(&v1::Cache::Stub::Store, store); });
  ASSERT_TRUE(BecomesPending(1));

  ASSERT_THAT(Cli({"purge", "--salt", "alice", "--yes"}), Exits(0, "Purged 8 objects"));
  raw.Signal(store.transfer());
  EXPECT_EQ(Must(stored.get()).shed_objects(), 8);
  EXPECT_FALSE(worker.client()
                   .Load({.keys = keys, .addresses = {Blocks{blocks}}, .lease = hit.lease})
                   .Wait()
                   .status.ok());
  EXPECT_EQ(Holdings().objects(), 0);
}

// The settings of docs/tiers.md, as a server's arguments.
PrivateServer::Words DocumentedSettings() {
  const std::string block = RunScript(R"(sed -n '/^```conf$/,/^```$/p' "$1" | grep -v '^```')",
                                      {harness::ProgramPath("../share/kvdepot/docs/tiers.md")})
                                .output;
  PrivateServer::Words words;
  std::istringstream lines(block);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("bind")) continue;
    std::istringstream parts("--" + line);
    for (std::string word; parts >> word;) words.push_back(word == "\"\"" ? "" : word);
  }
  return words;
}

std::string AsDepot(const std::string& address) {
  return fmt::format("cluster: {{addresses: {}, user: depot, password: PASSWORD}}\n", address);
}

TEST_P(TiersPurges, WithTheDocumentedSettingsAPromotedReplicaBringsNothingBack) {
  PrivateServer::Words settings = DocumentedSettings();
  settings.insert(settings.end(), {"--repl-diskless-sync-delay", "0"});
  server_ = StartServer(settings);
  StartDaemon("16MiB", AsDepot(server_->address()));
  NewWorker().Store(PromptKeys(1, 8));
  Flush();
  const auto replica = StartServer(settings);
  Must(replica->Call({"REPLICAOF", "127.0.0.1", server_->port()}));
  ASSERT_TRUE(Eventually([&] {
    return Must(server_->Info("slave0")).find("online") != std::string::npos &&
           Must(replica->Info("master_link_status")) == "up";
  }));
  const Json findings = CliJson({"doctor"})["findings"];
  EXPECT_EQ(std::ranges::count_if(findings,
                                  [](const Json& one) {
                                    return one["check"] == "cluster tier" && one["result"] == "ok";
                                  }),
            2)
      << findings;

  ASSERT_THAT(Cli({"purge", "pretend", "--erase", "--yes"}), Exits(0, ""));
  Must(replica->Call({"REPLICAOF", "NO", "ONE"}));
  ASSERT_TRUE(Eventually([&] { return !exists(replica->folder() / "dump.rdb"); }));
  Must(replica->Restart());
  EXPECT_EQ(Peer(AsDepot(replica->address())).worker.Restore(PromptKeys(1, 8)), 0);
}

TEST_P(TiersPurges, DoctorNamesEachSettingThatWouldBreakAPromise) {
  server_ = StartServer(DocumentedSettings());
  StartDaemon("16MiB", AsDepot(server_->address()));
  for (const auto& [command, finding] : std::vector<std::pair<PrivateServer::Words, std::string>>{
           {{"CONFIG", "SET", "maxmemory-policy", "allkeys-random"}, "may evict the purge tokens"},
           {{"CONFIG", "SET", "rdb-del-sync-files", "no"}, "set rdb-del-sync-files yes"},
           {{"CONFIG", "SET", "save", "60 1"}, "its snapshot would bring purged data back"},
           {{"CONFIG", "SET", "appendonly", "yes"}, "set appendonly no"},
           {{"ACL", "SETUSER", "default", "on", "nopass", "+@all"}, "set `user default off`"},
           {{"ACL", "SETUSER", "depot", "-scan", "-getrange", "-config"},
            "`--dry-run` would fail"}}) {
    EXPECT_THAT(Cli({"doctor"}).output, Not(HasSubstr(finding)));
    Must(server_->Call(command));
    EXPECT_THAT(Cli({"doctor"}).output, HasSubstr(finding));
  }
  // The rights that the last release listed are enough for a plain purge.
  EXPECT_THAT(Cli({"purge", "--salt", "alice", "--yes"}), Exits(0, ""));
  EXPECT_THAT(Cli({"purge", "--all", "--dry-run"}), Exits(1, "it was not counted"));
}

TEST(TiersServers, TheDocumentedSettingsLetOnlyTheDaemonInFromAnotherHost) {
  SKIP_UNLESS_ROOT();
  // In a network of its own, an address beyond loopback stands for the other host.
  const std::string script = R"sh(
    unshare -npf --mount-proc true || exit 77
    cd "$(mktemp -d)" && trap 'rm -r "$PWD"' EXIT
    ln -s "$(command -v valkey-server || command -v redis-server || command -v redis-check-rdb)" redis-server
    sed -n '/^```conf$/,/^```$/p' "$1" | grep -v '^```' | sed "$2" > server.conf
    echo 'cluster: {addresses: 192.0.2.1:6379, user: depot, password: PASSWORD}' > settings.yaml
    unshare -npf --mount-proc --kill-child sh -c '
      ip link set lo up && ip address add 192.0.2.1/32 dev lo
      ./redis-server server.conf > log &
      until grep -q "Ready to accept" log; do kill -0 $! || exit; sleep 0.01; done
      redis-cli -h 192.0.2.1 ping
      kvdepot doctor --config settings.yaml | grep cluster')sh";
  const std::string page = harness::ProgramPath("../share/kvdepot/docs/tiers.md");
  const Result documented = RunScript(script, {page, ""});
  if (documented.code == 77) GTEST_SKIP() << "cannot make namespaces";
  EXPECT_THAT(documented, Exits(0, "NOAUTH"));
  EXPECT_THAT(documented.output, testing::ContainsRegex("cluster tier +ok"));
  EXPECT_THAT(RunScript(script, {page, "/user default off/d"}),
              Exits(0, "it is in protected mode"));
}

}  // namespace
}  // namespace kvdepot::test
