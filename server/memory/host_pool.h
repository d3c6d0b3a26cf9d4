#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "server/memory/allocator.h"

namespace kvdepot::memory {

// The host memory that holds cached objects. It is made ready segment by segment in the
// background, so the daemon serves at once and no one call holds the GPU driver for long.
//
// Once a GPU is in use, every byte that the allocator hands out is pinned. Segments never touch,
// since a GPU copy may not cross from one pinned range into another. Thread-safe.
class HostPool {
 public:
  struct Options {
    uint64_t bytes = 0;
    uint64_t segment_bytes = 256 * kMiB;
    // The NUMA nodes to spread the segments over; none for any. Called once, in the background.
    std::function<std::vector<int>()> nodes = [] { return std::vector<int>(); };
  };
  struct Report {
    uint64_t capacity_bytes = 0;
    uint64_t ready_bytes = 0;
    uint64_t pinned_bytes = 0;
    uint64_t used_bytes = 0;
    absl::Status error;
  };
  // Pins memory for GPU copies, from any thread.
  using Pinner = std::function<absl::Status(Extent)>;

  static absl::StatusOr<std::unique_ptr<HostPool>> Create(Options options);
  ~HostPool();

  // Pins the segments that are ready, and later ones as they come. Only the first pinner counts.
  absl::Status PinWith(const Pinner& pinner);

  // Stops growing and pinning, for a quick exit.
  void Stop() { stopping_ = true; }

  Allocator& allocator() { return allocator_; }
  Report GetReport() const;

 private:
  HostPool(Options options, Extent mapping);

  void Grow();
  absl::Status Prepare(Extent segment, int node);

  const Options options_;
  const Extent mapping_;
  Allocator allocator_;
  std::atomic<bool> stopping_ = false;
  std::atomic<uint64_t> pinned_bytes_ = 0;

  absl::Mutex pin_mutex_;  // Held through slow driver calls.
  Pinner pinner_ ABSL_GUARDED_BY(pin_mutex_);
  std::vector<Extent> unpinned_ ABSL_GUARDED_BY(pin_mutex_);

  mutable absl::Mutex error_mutex_;
  absl::Status error_ ABSL_GUARDED_BY(error_mutex_);

  std::thread grower_;
};

}  // namespace kvdepot::memory
