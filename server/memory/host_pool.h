#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <absl/synchronization/notification.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "common/thread_pool.h"
#include "server/memory/allocator.h"
#include "server/memory/recovery.h"

namespace kvdepot::memory {

// The host memory that holds cached objects. It is made ready and pinned segment by segment in the
// background, so the daemon serves at once and no one call holds the GPU driver for long. A GPU
// can copy to and from a segment that is not pinned yet, though more slowly.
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
  // Pins memory for GPU copies, and unpins it, from any thread.
  struct Pinner {
    std::function<absl::Status(Extent)> pin;
    std::function<absl::Status(Extent)> unpin;
  };

  static absl::StatusOr<std::unique_ptr<HostPool>> Create(Options options);
  ~HostPool();

  // Returns at once, and pins the segments that are ready, and later ones as they come. Only the
  // first pinner counts, but each call tries again what has failed. A failure is in the report.
  void PinWith(Pinner pinner);

  // Adds and retires segments until those in service have `bytes`. After a failure, capacity()
  // says how far it got. Slow, and for one caller at a time, like ReleaseRetired.
  absl::Status Resize(uint64_t bytes);
  // Gives back the retired segments that have become empty. Returns whether that was all of them.
  absl::StatusOr<bool> ReleaseRetired();

  // Stops growing and pinning, for a quick exit.
  void Stop() { stopping_ = true; }
  bool stopping() const { return stopping_; }

  Allocator& allocator() { return allocator_; }
  uint64_t capacity() const { return capacity_; }
  Report GetReport() const;

  // Null without a path.
  Catalog* catalog() { return catalog_.get(); }
  // The records that an earlier daemon has left. Their memory is in use until they are adopted.
  std::vector<Catalog::Id> TakeRecovered() { return std::move(recovered_); }

 private:
  // By number, which is also in the name of a segment's file.
  using Segments = std::map<uint32_t, Segment>;
  struct Entry {
    Segment segment;
    bool pinned = false;
    bool retired = false;
  };

  explicit HostPool(Options options) : options_(std::move(options)), capacity_(options_.bytes) {}

  absl::Status OpenFolder();
  // New segments with `bytes` in all, under the lowest numbers that are unused.
  absl::StatusOr<Segments> Reserve(uint64_t bytes);
  void Start(Segments fresh);
  // Gives the segments memory, and hands them to the allocator.
  absl::Status Add(Segments fresh);
  absl::Status Add(uint32_t number, Segment segment);
  // Returns false if all are pinned.
  absl::StatusOr<bool> PinNext();
  absl::Status Pin(uint32_t number, Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Requires that no write to a segment will fault: all are faulted in, or nobody writes any more.
  void StampSegments();
  void SetError(absl::Status& error, const absl::Status& status);

  const Options options_;
  std::unique_ptr<PoolFolder> folder_;
  std::unique_ptr<Catalog> catalog_;
  std::vector<Catalog::Id> recovered_;
  Allocator allocator_;
  std::atomic<uint64_t> capacity_;
  std::atomic<uint64_t> pinned_bytes_ = 0;
  std::atomic<bool> stopping_ = false;

  absl::Notification started_;  // Start has ended.
  std::vector<int> nodes_;

  absl::Mutex mutex_;  // Held through slow driver calls.
  Pinner pinner_ ABSL_GUARDED_BY(mutex_);
  std::map<uint32_t, Entry> segments_ ABSL_GUARDED_BY(mutex_);  // Those that the allocator has.

  mutable absl::Mutex error_mutex_;  // Guards these two.
  absl::Status growth_error_;
  absl::Status pin_error_;

  std::unique_ptr<ThreadPool> threads_ = std::make_unique<ThreadPool>("host-pool", 2);
};

}  // namespace kvdepot::memory
