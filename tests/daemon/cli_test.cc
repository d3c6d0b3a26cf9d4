// The programs, run as a user runs them.

#include <csignal>

#include "tests/support/daemon_test.h"
#include "tests/support/programs.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;

class CliPrograms : public DaemonTest {};
ON_BOTH_BACK_ENDS(CliPrograms);

TEST_P(CliPrograms, TheDemoVerifiesEveryByte) {
  const Json report = JsonOf(
      RunProgram({"kvdepot", "demo", "--json", "--tokens", "300", "--backend", NameOf(backend())}));
  EXPECT_EQ(report["backend"], NameOf(backend()));
  EXPECT_EQ(report["tokens_stored"], 288);
  EXPECT_EQ(report["tokens_hit"], 288);
  EXPECT_EQ(report["bytes_verified"], 288 * 32 * 2 * 8 * 128 * 2);
}

TEST_P(CliPrograms, TheDemosWorkerFailsOnAWrongByte) {
  StartDaemon();
  Worker liar = NewWorker(ModelShape(), 4);
  const std::vector<Key> keys = PromptKeys(1, 2);
  const Ids blocks = {0, 1};
  Must(liar.Fill(keys, blocks));
  std::array<std::byte, 1> byte{};
  Must(liar.kv().memory().Read(40'000, byte));
  byte[0] ^= std::byte{1};
  Must(liar.kv().memory().Write(40'000, byte));
  Must(liar.client().Store({.keys = keys, .addresses = {Blocks{blocks}}}).Wait().status);

  const Result result =
      RunProgram({"kvdepot", "--socket", socket(), "demo-worker", "load", NameOf(backend()), "32"});
  EXPECT_EQ(result.code, 1);
  EXPECT_THAT(result.errors, HasSubstr("wrong byte 7232 of block"));
}

TEST_P(CliPrograms, TheBenchmarkReportsRatios) {
  for (const char* addresses : {"blocks", "slots", "scattered"}) {
    const Json report = JsonOf(RunProgram({"kvdepot-bench", "transfer", "--json", "--tokens", "64",
                                           "--heads", "1", "--rounds", "1", "--busy", "--addresses",
                                           addresses, "--backend", NameOf(backend())}));
    EXPECT_EQ(report["backend"], NameOf(backend()));
    EXPECT_EQ(report["verified"], true);
    EXPECT_EQ(report["bytes"], 64 * 32 * 2 * 128 * 2);
    for (const char* figure : {"load_ratio", "store_ratio", "load_worker_keeps"})
      EXPECT_GT(report.at(figure), 0);
  }
}

TEST_P(CliPrograms, EachBenchmarkGivesItsFigures) {
  const auto figures = [](const std::string& command) {
    return JsonOf(RunScript("kvdepot-bench " + command + " --json", {}));
  };
  const std::string small = fmt::format(" --backend {} --tokens 256 --heads 1", NameOf(backend()));
  EXPECT_EQ(figures("transfer --rounds 1 --latent --window 64 --codec lossless --by-head" +
                    small)["bytes"],
            16 * (256 + 64) * 128 * 2);
  EXPECT_GT(figures("latency --loads 20" + small).at("p99_us_beside_bulk"), 0);
  EXPECT_GT(figures("overlap --rounds 1 --surviving" + small).at("ratio_to_longer"), 0);
  EXPECT_GT(figures("start --pool 16MiB").at("serving_s"), 0);
  EXPECT_EQ(figures("restart --pool 256MiB").at("used_bytes"), 256 << 20);
  const Json lookup = figures("lookup --objects 50000 --rounds 1");
  EXPECT_GT(lookup.at("ratio_to_empty_call"), 0);
  EXPECT_GT(lookup.at("worst_ratio_during_admin"), 0);
  EXPECT_GT(lookup.at("index_bytes_per_object"), 100);
}

TEST_P(CliPrograms, AShortSoakFindsNoWrongByte) {
  const Json report =
      JsonOf(RunScript(fmt::format("kvdepot-bench soak --seconds 20 --json --backend {}",
                                   backend() == Backend::kCuda ? "cuda --no-cluster" : "cpu"),
                       {}));
  EXPECT_EQ(report.at("wrong_bytes"), 0);
  for (const char* count :
       {"operations", "failed_loads", "cancelled_loads", "faults", "tier_counter_checks"}) {
    EXPECT_GT(report.at(count), 0) << count;
  }
}

TEST_P(CliPrograms, StatusShowsWhatTheDaemonHolds) {
  StartDaemon();
  Worker worker = NewWorker();
  worker.Store(PromptKeys(1, 8));
  worker.Restore(PromptKeys(1, 16));

  const Result table = RunProgram({"kvdepot", "status", "--socket", socket()});
  EXPECT_EQ(table.code, 0);
  EXPECT_THAT(table.output, HasSubstr("128 KiB of 16 MiB used"));
  EXPECT_THAT(table.output, HasSubstr("128 of 256 tokens hit (50.0%)"));
  const Json report = JsonOf(RunProgram({"kvdepot", "--json", "--socket", socket(), "status"}));
  EXPECT_EQ(report["holdings"]["objects"], 8);
  EXPECT_EQ(report["host_pool"]["used_bytes"], 8 * kSmallModel.block_bytes());
  EXPECT_EQ(report["gpus"].size(), backend() == Backend::kCuda ? 1 : 0);
}

TEST_P(CliPrograms, TheExampleMakesItsRoundTrip) {
  StartDaemon();
  const Result result = RunProgram({"round_trip", socket()});
  EXPECT_EQ(result.code, 0) << result.errors;
  EXPECT_EQ(result.output, "2 chunks hit, and their bytes match\n");
}

TEST(CliErrors, EachSaysWhatToDoAndHasItsExitCode) {
  const auto scratch = Must(harness::PrivateDaemon::Create("host_pool:\n  sise: 1GiB\n"));
  const std::string socket = scratch->socket();
  const std::string settings = scratch->folder() / "settings.yaml";
  const std::vector<std::tuple<std::vector<std::string>, int, std::string>> cases = {
      {{"kvdepot", "status", "--socket", socket}, 3, "no daemon at \"" + socket + "\"; start one"},
      {{"kvdepot", "status", "--socket", "/tmp/\x1b[31m"}, 3, R"("/tmp/\x1b[31m")"},
      {{"kvdepot"}, 2, "--help"},
      {{"kvdepot", "demo", "--tokens", "0"}, 2, "--tokens"},
      {{"kvdepotd", "--config", settings},
       2,
       "line 2: \"host_pool.sise\" is not a setting; did you mean host_pool.size?"},
      {{"kvdepotd", "--config", settings + "x"}, 2, "No such file"},
      {{"kvdepotd", "--config", scratch->folder()}, 2, "Is a directory"},
      {{"kvdepotd", "--socket", std::string(200, 'x')}, 2, "choose a shorter one"},
      {{"kvdepotd", "--socket", settings}, 1, "exists and is not a socket"},
  };
  for (const auto& [arguments, code, text] : cases) {
    const Result result = RunProgram(arguments);
    EXPECT_EQ(result.code, code) << text;
    EXPECT_THAT(result.errors, HasSubstr(text));
  }
  EXPECT_TRUE(std::filesystem::is_regular_file(settings));
}

TEST(CliErrors, ASocketPathMayHaveAnyCharactersAndMissingFolders) {
  const auto scratch = Must(harness::PrivateDaemon::Create("host_pool.size: 1MiB"));
  const std::string socket = scratch->folder() / "new folder" / "100%41?#é.sock";
  const auto daemon =
      Must(harness::Process::Start({harness::ProgramPath("kvdepotd"), "--socket", socket,
                                    "--config", scratch->folder() / "settings.yaml"}));
  EXPECT_TRUE(
      Eventually([&] { return RunProgram({"kvdepot", "status", "--socket", socket}).code == 0; }));
  EXPECT_TRUE(std::filesystem::is_socket(socket));
  daemon->Signal(SIGINT);
  EXPECT_EQ(daemon->Wait(absl::Seconds(20)), 0);
}

}  // namespace
}  // namespace kvdepot::test
