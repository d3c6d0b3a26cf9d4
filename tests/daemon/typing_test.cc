// The CLI as people type it: slips, help, completion, filters, the socket, and `top` on a terminal.

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "tests/support/lower_tier_test.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;

class CliTyping : public LowerTierTest {};
ON_THE_HOST(CliTyping);

TEST_P(CliTyping, AMistypedNameGetsTheNearestRealOneAndChangesNothing) {
  StartDaemon();
  NewWorkerOf("chat", "meta-llama/Llama-3.1-8B").Store(PromptKeys(1, 8));
  for (const Arguments& arguments :
       std::vector<Arguments>{{"purge", "--tenant", "caht", "--yes"},
                              {"purge", "--tenant", "Chat", "--yes"},
                              {"purge", "--tenant", "unlike-any", "--yes"},
                              {"quota", "caht", "16MiB"},
                              {"quota", "chats"},
                              {"pin", "--tenant", "cht"},
                              {"events", "--tenant", "caht"},
                              {"explain", "id", "--tenant", "caht"}}) {
    EXPECT_THAT(Cli(arguments), Exits(1, R"(did you mean "chat"?)")) << arguments[0];
  }
  EXPECT_THAT(Cli({"purge", "llama-3.1-8b", "--yes"}),
              Exits(1, R"(did you mean "meta-llama/Llama-3.1-8B"?)"));
  EXPECT_EQ(Status().tenants_size(), 1);
  EXPECT_EQ(Holdings().objects(), 8);

  EXPECT_THAT(Cli({"quota", "batch", "16MiB"}), Exits(0, "is known so far"));
  EXPECT_THAT(Cli({"quota", "chat2", "16MiB", "--unlisted"}), Exits(0, "chat2"));
  for (int repeat = 0; repeat < 2; ++repeat)
    EXPECT_THAT(Cli({"purge", "--tenant", "chat", "--yes"}), Exits(0, "Purged"));
}

TEST(CliHelp, AMistypedCommandOrOptionGetsTheNearestRealOne) {
  for (const auto& [typed, meant] :
       std::vector<std::pair<std::string, std::string>>{{"stats", "status"},
                                                        {"--json purg --all", "purge"},
                                                        {"config chek x", "check"},
                                                        {"help sizng", "sizing"},
                                                        {"purge --tenat chat", "--tenant"},
                                                        {"purge --all --dryrun", "--dry-run"}}) {
    EXPECT_THAT(RunScript("kvdepot " + typed), Exits(2, "did you mean " + meant + "?"));
  }
  EXPECT_EQ(RunScript("kvdepot help").output, RunScript("kvdepot --help").output);
  EXPECT_THAT(RunScript("kvdepot help config check"), Exits(0, "kvdepot config check [OPTIONS]"));
  EXPECT_THAT(RunScript("kvdepot"), Exits(2, "Show what the daemon holds"));
}

TEST(CliHelp, BashCompletesCommandsAndTheirOptions) {
  const auto complete = [](const std::string& words) {
    return RunScript(R"sh(bash -c 'source <(kvdepot completion bash); COMP_WORDS=(kvdepot $0)
                          COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _kvdepot; echo ${COMPREPLY[*]}' "$1")sh",
                     {words})
        .output;
  };
  EXPECT_EQ(complete("re"), "replay resize resume reload\n");
  EXPECT_EQ(complete("--json purge --e"), "--erase\n");
  EXPECT_EQ(complete("config s"), "show\n");
}

TEST_P(CliTyping, EventsCanBeFilteredAlsoForNamespacesThatComeLater) {
  StartDaemon("1MiB", "host_pool.eviction: lru");
  NewWorkerOf("first").Store(PromptKeys(1, 64));
  const auto reader = StartProgram({"kvdepot", "--socket", socket(), "events", "--json", "--tenant",
                                    "later", "--kind", "evicted,purged", "--count", "3"});
  Worker later = NewWorkerOf("later");
  const Json id = CliJson({"workers"})["workers"][0]["namespace_id"];
  for (uint64_t prompt = 1; !reader->Wait({}); ++prompt) {
    later.Store(PromptKeys(prompt, 32));
    NewWorkerOf("first").Store(PromptKeys(prompt + 1, 32));
  }
  const std::vector<Json> events = JsonLines(Finish(*reader).output);
  EXPECT_EQ(events.size(), 3);
  for (const Json& event : events)
    EXPECT_EQ(std::pair(event["kind"], event["namespace_id"]), std::pair(Json("evicted"), id));
}

TEST(CliSockets, TheCommandsAndTheClientsLookInTheSamePlaces) {
  SKIP_UNLESS_ROOT();
  const Result result = RunScript(R"sh(
    unshare -mpf true || exit 77
    own=/tmp/kvdepot-$(id -u); mkdir -p -m 700 "$own"
    exec unshare -mpf --kill-child --mount-proc sh -ec '
      mount -t tmpfs -o mode=700 none "$0"; mount -t tmpfs none /run; mkdir /run/kvdepot
      serve() { kvdepotd --host-pool-size 64MiB "$@" 2>/dev/null & }
      use() { kvdepot health --wait 1m; round_trip; kvdepot status | grep -e " at " -e objects; }
      serve; kvdepot health --wait 1m; kill -9 $!   # It leaves its files.
      serve --socket /run/kvdepot/kvdepot.sock; use
      export KVDEPOT_SOCKET=/run/other.sock
      serve; use' "$own")sh");
  if (result.code == 77) GTEST_SKIP() << "cannot make namespaces";
  EXPECT_THAT(result, Exits(0, ""));
  EXPECT_THAT(result.output,
              testing::ContainsRegex("/run/kvdepot/kvdepot.sock[^\n]*\nobjects "
                                     "+[1-9].*/run/other.sock[^\n]*\nobjects +[1-9]"));
}

TEST_P(CliTyping, TopFitsEightyColumnsOutlastsARestartAndQuitsOnQ) {
  const std::string settings = OnCluster() + kOnDisk;
  StartDaemon("16MiB", settings);
  Worker worker = NewWorkerOf("a-tenant-with-a-long-name",
                              "/models/nvidia/模型-Llama-3.1-Nemotron-70B-Instruct");
  worker.Store(PromptKeys(1, 8));
  const std::string keys = daemon().folder() / "keys";
  const auto top = StartScript(
      R"sh(mkfifo "$2"; script -qec "stty cols 80 rows 24; kvdepot --socket $1 top --interval 50ms; stty -a" /dev/null 0<>"$2")sh",
      {socket(), keys});
  const auto shows = [&](const std::string& text, size_t from) {
    return Eventually([&] {
      worker.client().Lookup(PromptKeys(2, 8)).get();
      return top->output().find(text, from) != std::string::npos;
    });
  };
  ASSERT_TRUE(shows("100.0% never_seen", 0));
  daemon().process().Signal(SIGKILL);
  ASSERT_TRUE(shows("waiting for the daemon", 0));
  const size_t before = top->output().size();
  Must(daemon().Start());
  ASSERT_TRUE(shows("Instruct", before));

  const std::string frames = top->output();
  std::ofstream(keys) << "q";
  const Result result = Finish(*top);
  EXPECT_THAT(result, Exits(0, " icanon"));
  EXPECT_THAT(frames, HasSubstr("q quits"));
  for (const absl::string_view line :
       absl::StrSplit(absl::StrReplaceAll(frames, {{"\x1b[H\x1b[2J", ""}}), "\r\n")) {
    EXPECT_LE(line.size(), 80) << line;
  }
}

}  // namespace
}  // namespace kvdepot::test
