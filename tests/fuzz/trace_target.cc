// A file for `kvdepot replay`.

#include <sstream>

#include "server/replay/replay.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

bool RunTrace(std::string_view input) {
  std::istringstream file{std::string(input)};
  uint32_t block_tokens = 512;
  const absl::StatusOr<replay::Trace> trace = replay::ReadTrace(file, block_tokens);
  if (!trace.ok()) return false;
  const auto blocks = static_cast<double>(replay::CountBlocks(*trace));
  const auto repeats = blocks - static_cast<double>(replay::CountDistinctBlocks(*trace));
  const double rate = replay::HitRate(*trace, 4, cache::Policy::Name::kAdaptive, block_tokens);
  KVD_REQUIRE(rate >= 0 && rate * blocks <= repeats + 1e-6);
  return rate > 0;
}

std::vector<std::string> TraceSeeds() {
  const std::string first = R"({"timestamp": 0, "input_length": 1536, "hash_ids": [1, 2, 3]})";
  const std::string second =
      R"({"timestamp": 9.5, "input_length": 2100, "hash_ids": [1, 2, 4, 5, 6], "block_tokens": 512})";
  return {first + "\n" + second, "[" + first + ", " + second + "]"};
}

}  // namespace

Target TraceTarget() { return {"trace", RunTrace, TraceSeeds}; }

}  // namespace kvdepot::fuzz
