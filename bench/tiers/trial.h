// What the benchmarks of both tiers share: the load, the timing and the report.

#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "server/tiers/tier.h"

namespace kvdepot::bench {

struct TierLoad {
  // Adds the options that set it.
  void AddOptions(CLI::App& app);

  uint64_t records() const { return std::max<uint64_t>(bytes / record_bytes, 1); }
  uint64_t moved_bytes() const { return records() * record_bytes; }

  uint64_t record_bytes = kMiB;
  uint64_t bytes = kGiB;  // In each round and direction.
  uint64_t batch_bytes = 128 * kMiB;
  int rounds = 5;
  bool json = false;
};

// Another program that moves as many bytes in the same sizes. Both return bytes a second.
struct Yardstick {
  std::string name;
  std::function<absl::StatusOr<double>()> write;
  std::function<absl::StatusOr<double>()> read;
  std::function<absl::Status()> end_round = [] { return absl::OkStatus(); };
};

// Times both in turns, checks every byte that the tier returns, and prints the report.
absl::Status CompareTier(const TierLoad& load, tiers::Tier& tier, const Yardstick& yardstick);

}  // namespace kvdepot::bench
