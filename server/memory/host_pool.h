#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <atomic>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "server/memory/allocator.h"
#include "server/memory/recovery.h"

namespace kvdepot::memory {

// The host memory that holds cached objects. It is made ready segment by segment in the
// background, so the daemon serves at once and no one call holds the GPU driver for long.
//
// Once a GPU is in use, every byte that the allocator hands out is pinned. Segments never touch,
// since a GPU copy may not cross from one pinned range into another.
//
// With a path, each segment is a file there, and a catalog says what they hold. The segments in
// which an earlier daemon has left objects are ready from the start. Thread-safe.
class HostPool {
 public:
  struct Options {
    uint64_t bytes = 0;
    uint64_t segment_bytes = 256 * kMiB;
    std::string path;  // Empty for memory that ends with the process.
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

  // Null without a path.
  Catalog* catalog() { return catalog_.get(); }
  // The records that an earlier daemon has left. Their memory is in use until they are adopted.
  std::vector<Catalog::Id> TakeRecovered() { return std::move(recovered_); }

 private:
  HostPool(Options options, Extent mapping);

  absl::Status OpenFolder();
  void Grow();
  void FaultIn(Extent segment) const;
  absl::Status Prepare(uint32_t number, int node);
  absl::Status Pin(uint32_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(pin_mutex_);
  // Requires that no write to a segment will fault: all are faulted in, or nobody writes any more.
  void StampSegments();

  const Options options_;
  const Extent mapping_;
  std::vector<Extent> segments_;
  std::vector<bool> is_kept_;  // For each, whether it holds an earlier daemon's objects.
  std::unique_ptr<PoolFolder> folder_;
  std::unique_ptr<Catalog> catalog_;
  std::vector<Catalog::Id> recovered_;
  Allocator allocator_;
  std::atomic<bool> stopping_ = false;
  std::atomic<uint64_t> pinned_bytes_ = 0;

  absl::Mutex pin_mutex_;  // Held through slow driver calls.
  Pinner pinner_ ABSL_GUARDED_BY(pin_mutex_);
  std::vector<uint32_t> ready_ ABSL_GUARDED_BY(pin_mutex_);  // The allocator has these segments.
  std::set<uint32_t> pinned_ ABSL_GUARDED_BY(pin_mutex_);

  mutable absl::Mutex error_mutex_;
  absl::Status error_ ABSL_GUARDED_BY(error_mutex_);

  std::thread grower_;
};

}  // namespace kvdepot::memory
