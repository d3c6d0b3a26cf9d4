// Times stores and loads through a private daemon, each beside the limit.

#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "client/harness/paged_worker.h"

namespace kvdepot::bench {

struct TransferOptions {
  harness::Backend backend = harness::Backend::kCpu;
  harness::ModelShape shape;
  uint32_t tokens = 8192;
  std::string addresses = "blocks";  // Or "slots" for whole blocks, or "scattered" for any slots.
  std::string path = "auto";
  uint32_t threads = 1;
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
};

// Fails with kDataLoss on any wrong byte.
absl::StatusOr<TransferResult> MeasureTransfers(const TransferOptions& options);

}  // namespace kvdepot::bench
