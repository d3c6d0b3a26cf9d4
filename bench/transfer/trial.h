// Times stores and loads through a private daemon, each beside the limit.

#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "bench/transfer/testbed.h"
#include "common/limits.h"

namespace kvdepot::bench {

struct TransferOptions : TestbedOptions {
  // Prompts in a round.
  size_t prompts() const {
    return std::clamp<size_t>(kGiB / std::max<uint64_t>(shape.PromptBytes(chunks()), 1), 2, 8);
  }

  std::string addresses = "blocks";  // Or "slots" for whole blocks, or "scattered" for any slots.
  uint32_t rounds = 7;
  bool busy = false;
};

// Medians over the rounds.
struct Timing {
  double seconds = 0;
  double limit_seconds = 0;

  double ratio() const { return limit_seconds / seconds; }
};

struct Speed {
  Timing steady;            // A transfer that is submitted when the one before it has ended.
  Timing after_idle;        // The first of a round: it finds threads asleep and caches cold.
  double worker_keeps = 0;  // If it is busy: its speed during transfers over its speed alone.
};

struct TransferResult {
  uint64_t bytes = 0;
  Speed store;
  Speed load;
  double capacity_ratio = 0;  // The bytes that were stored over the room that they took.
};

// Fails with kDataLoss on any wrong byte.
absl::StatusOr<TransferResult> MeasureTransfers(const TransferOptions& options, Testbed& bed);

}  // namespace kvdepot::bench
