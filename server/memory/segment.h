#pragma once

#include <absl/status/statusor.h>

#include <atomic>
#include <memory>

#include "common/limits.h"
#include "server/memory/free_list.h"

namespace kvdepot::memory {

inline constexpr uint64_t kPageBytes = 4 * kKiB;
inline constexpr uint64_t kHugePageBytes = 2 * kMiB;
inline constexpr int kAnyNode = -1;

constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) {
  return (value + unit - 1) / unit * unit;
}

// One mapping of the host pool. It starts on a huge page, and never touches another, since a GPU
// copy may not cross from one pinned range into the next.
class Segment {
 public:
  // Takes only address space, over which a file may be mapped in whole huge pages.
  static absl::StatusOr<Segment> Reserve(uint64_t bytes);

  Extent memory() const { return memory_; }
  // The NUMA node of its first page.
  int FindNode() const;

  // Both map every page, unless `stop` is set meanwhile. The first writes to them, and the second
  // keeps their contents.
  void Populate(const std::atomic<bool>& stop) const;
  void FaultIn(const std::atomic<bool>& stop) const;

 private:
  struct Unmap {
    void operator()(void* start) const;
    size_t bytes;
  };

  Segment(void* start, size_t length, uint64_t bytes);

  std::unique_ptr<void, Unmap> mapping_;
  Extent memory_;
};

// Moves the calling thread to a NUMA node, so that the pages which it touches first land there.
// Containers often forbid mbind, but they let a thread choose among their CPUs.
void RunOnNode(int node);

}  // namespace kvdepot::memory
