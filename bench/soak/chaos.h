// Runs a daemon with every tier and some workers, and does them harm at random.

#pragma once

#include <absl/status/statusor.h>

#include <nlohmann/json.hpp>
#include <string>

namespace kvdepot::bench {

struct SoakOptions {
  std::string backend = "auto";
  double seconds = 60;
  uint64_t operations = 0;  // It goes on until it has both.
  uint64_t seed = 1;
  uint32_t workers = 8;
  bool no_cluster = false;
  std::string cluster = "redis";
  bool encrypt = false;
};

struct SoakResult {
  nlohmann::ordered_json figures;
  absl::Status verdict;  // Of a wrong byte, a hang, a crash or a leak.
};

// Fails only if it cannot be set up.
absl::StatusOr<SoakResult> Soak(const SoakOptions& options);

}  // namespace kvdepot::bench
