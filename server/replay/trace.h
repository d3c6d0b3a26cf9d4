#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <istream>
#include <vector>

namespace kvdepot::replay {

// The ids of a prompt's whole blocks. Equal ids mean an equal prefix.
using Prompt = std::vector<uint64_t>;

struct Request {
  double seconds = 0;  // Since the first request.
  Prompt prompt;
};

// In the order of arrival.
using Trace = std::vector<Request>;

// Reads JSON objects with `timestamp` in ms, `input_length` and `hash_ids`: the form in which
// Mooncake's traces are published. They stand one on each line, or in one array. A request that has
// `block_tokens` sets that. An error names the line, or the request's place in the array.
absl::StatusOr<Trace> ReadTrace(std::istream& input, uint32_t& block_tokens);

uint64_t CountBlocks(const Trace& trace);
uint64_t CountDistinctBlocks(const Trace& trace);

}  // namespace kvdepot::replay
