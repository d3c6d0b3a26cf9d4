#pragma once

#include <absl/status/status.h>

#include <string>

namespace kvdepot::bench {

struct SoakWorkerOptions {
  std::string backend;
  std::string socket;
  std::string scoreboard;
  uint32_t index = 0;  // Decides its layout and its tenant.
  uint64_t seed = 0;
};

// Looks up, loads, stores and cancels at random, and checks all of its memory after each load.
// Returns only if it cannot go on.
absl::Status RunSoakWorker(const SoakWorkerOptions& options);

}  // namespace kvdepot::bench
