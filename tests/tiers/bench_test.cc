// The tiers' benchmarks run, and verify. Their figures are not judged here.

#include "client/harness/process.h"
#include "tests/tiers/tier_test.h"

namespace kvdepot::test::stores {
namespace {

TEST(TiersBench, BothReportRatiosAndLeaveNothingBehind) {
  const ScratchFolder folder;
  for (std::vector<std::string> command :
       {std::vector<std::string>{"disk", "--path", folder.path()}, {"cluster"}}) {
    command.insert(command.begin(), harness::ProgramPath("kvdepot-bench"));
    command.insert(command.end(),
                   {"--size", "16MiB", "--record-size", "64KiB", "--rounds", "1", "--json"});
    const std::string report = Must(bench::RunTool(command));
    EXPECT_THAT(report, testing::HasSubstr("\"bytes\": 16777216"));
    EXPECT_THAT(report, testing::HasSubstr("\"verified\": true"));
    EXPECT_THAT(report, testing::ContainsRegex("\"read_ratio\": [0-9.]*[1-9]"));
  }
  EXPECT_TRUE(is_empty(folder.path()));
}

TEST(TiersBench, AFetchThroughADaemonIsTimedFromEitherTier) {
  const ScratchFolder folder;
  for (const char* const tier : {"disk", "cluster"}) {
    const std::string report = Must(
        bench::RunTool({harness::ProgramPath("kvdepot-bench"), "fetch", "--tier", tier, "--path",
                        folder.path(), "--tokens", "256", "--rounds", "1", "--json"}));
    EXPECT_THAT(report, testing::HasSubstr("\"bytes\": 33554432"));
    EXPECT_THAT(report, testing::ContainsRegex("\"ratio\": [0-9.]*[1-9]"));
  }
  EXPECT_TRUE(is_empty(folder.path()));
}

}  // namespace
}  // namespace kvdepot::test::stores
