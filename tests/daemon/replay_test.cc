// kvdepot replay, run as a user runs it.

#include <fmt/format.h>

#include "tests/support/programs.h"

namespace kvdepot::test {
namespace {

std::string TraceLine(int timestamp, int tokens, const std::string& ids) {
  return fmt::format(R"({{"timestamp": {}, "input_length": {}, "hash_ids": [{}]}})", timestamp,
                     tokens, ids);
}

Result Replay(const std::string& trace, const std::string& options = "") {
  return RunScript(R"(printf %s "$1" | kvdepot replay - )" + options, {trace});
}

// Of 8 whole blocks, the last request hits 3. With room for 3, the second has evicted two of them.
std::array<std::string, 3> ThreeRequests() {
  return {TraceLine(0, 1600, "1, 2, 3, 4"), TraceLine(5, 1024, "5, 6"),
          TraceLine(9, 1600, "1, 2, 3, 4")};
}

TEST(TiersReplay, ItCountsTheWholeBlocksOfEachLeadingRun) {
  const auto [a, b, c] = ThreeRequests();
  const std::string trace = a + "\n" + b + "\n" + c + "\n";
  EXPECT_EQ(JsonOf(Replay(trace, "--capacity-blocks 3 --policy lru --json"))["hit_rate"], 0.125);
  const Json report = JsonOf(Replay(trace, "--capacity-blocks 5 --block-size 1KiB --json"));
  EXPECT_EQ(report["hit_rate"], 0.375);
  EXPECT_EQ(report["policy"], "adaptive");
  EXPECT_EQ(report["capacity_bytes"], 5120);
  EXPECT_THAT(Replay(trace, "--capacity-blocks 2 --policy lru --block-size 1GiB"),
              Exits(0,
                    "         4       4 GiB     25.0%\n"
                    "         8       8 GiB     37.5%  holds everything\n"));
}

TEST(TiersReplay, AByteOrderMarkLineEndsBlankLinesAndTheOrderOfLinesChangeNothing) {
  const auto [a, b, c] = ThreeRequests();
  EXPECT_EQ(JsonOf(Replay("\xEF\xBB\xBF" + a + "\r\n\r\n " + c + "\r" + b,
                          "--capacity-blocks 3 --policy lru --json"))["hit_rate"],
            0.125);
}

TEST(TiersReplay, FloatsAndOneArrayChangeNothingAndACompressedFileNamesItsPipe) {
  const auto [a, b, c] = ThreeRequests();
  const std::string floats =
      R"({"timestamp": 5.0, "input_length": 1024.0, "hash_ids": [5.0, 6e0]})";
  for (const std::string& trace :
       {fmt::format("{}\n{}\n{}", a, floats, c), fmt::format("[{},{},{}]", a, b, c),
        fmt::format("\xEF\xBB\xBF\r\n[\r\n  {},\r\n  {},\r\n  {}\r\n]\r\n", a, floats, c)}) {
    EXPECT_EQ(JsonOf(Replay(trace, "--capacity-blocks 3 --policy lru --json"))["hit_rate"], 0.125);
  }
  EXPECT_THAT(Replay("[" + a + ", 7]"), Exits(2, "request 2 of the array: expected an object"));
  EXPECT_THAT(Replay("[" + a), Exits(2, "not one whole JSON array"));
  for (const auto& [program, pipe] :
       {std::pair("gzip", "`zcat FILE |"), std::pair("xz", "`xzcat FILE |")}) {
    EXPECT_THAT(RunScript(R"(echo "$1" | $2 | kvdepot replay -)", {a, program}), Exits(2, pipe));
  }
}

TEST(TiersReplay, AnErrorNamesTheLineAndTheCause) {
  const std::string good = TraceLine(0, 512, "1") + "\r\n\n";
  for (const auto& [line, message] : std::vector<std::pair<std::string, std::string>>{
           {R"({"timestamp": 1, "input_len)", "line 3: expected one whole JSON object"},
           {R"({"timestamp": 1, "input_length": 5})", "line 3: hash_ids is missing"},
           {R"({"timestamp": "noon"})", "line 3: timestamp must be a number"},
           {TraceLine(1, -1, ""), "line 3: input_length must be a whole number of tokens, not -1"},
           {TraceLine(1, 512, "1.5"), "line 3: hash_ids must be integers"},
           {TraceLine(1, 1024, "1"), "--block-tokens"},
           {TraceLine(1, 48, "1, 2, 3"), "--block-tokens"}}) {
    EXPECT_THAT(Replay(good + line), Exits(2, message));
  }
  EXPECT_THAT(Replay("\n"), Exits(2, "no request with a whole block"));
  EXPECT_THAT(Replay(good, "--json"), Exits(2, "--capacity-blocks"));
  EXPECT_THAT(Replay(good, "--policy fifo"), Exits(2, "adaptive,lru"));
  EXPECT_THAT(RunProgram({"kvdepot-bench", "replay", "absent.jsonl"}), Exits(1, "No such file"));
}

}  // namespace
}  // namespace kvdepot::test
