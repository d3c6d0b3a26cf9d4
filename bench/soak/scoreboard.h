#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <atomic>
#include <memory>
#include <string>

namespace kvdepot::bench {

// What the workers of a soak count, in a mapped file, so that it outlasts each of them.
struct Scoreboard {
  static constexpr size_t kMostWorkers = 64;

  // Makes the file if need be.
  static absl::StatusOr<std::shared_ptr<Scoreboard>> Open(const std::string& path);

  // A load counts once all of the worker's memory has been checked, however the load ended.
  std::atomic<uint64_t> loads;
  std::atomic<uint64_t> failed_loads;
  std::atomic<uint64_t> cancelled_loads;
  std::atomic<uint64_t> stores;  // That published something.
  std::atomic<uint64_t> checked_bytes;
  std::atomic<uint64_t> wrong_bytes;
  std::array<std::atomic<uint64_t>, kMostWorkers> loads_of;  // Each worker's that succeeded.
};

}  // namespace kvdepot::bench
