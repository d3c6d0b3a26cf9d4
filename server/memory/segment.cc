#include "server/memory/segment.h"

#include <absl/base/attributes.h>
#include <numa.h>
#include <numaif.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>

#include "common/status.h"

namespace kvdepot::memory {

absl::StatusOr<Segment> Segment::Reserve(uint64_t bytes) {
  const size_t length = RoundUp(bytes, kHugePageBytes) + kHugePageBytes;
  void* const start = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    return SystemError("cannot reserve the host pool (lower host_pool.size)");
  }
  // Without huge pages the pool is slower to pin, and works all the same.
  (void)madvise(start, length, MADV_HUGEPAGE);
  (void)madvise(start, length, MADV_DONTDUMP);
  return Segment(start, length, bytes);
}

Segment::Segment(void* start, size_t length, uint64_t bytes)
    : mapping_(start, Unmap{length}),
      memory_(static_cast<std::byte*>(start) + -reinterpret_cast<uintptr_t>(start) % kHugePageBytes,
              bytes) {}

void Segment::Unmap::operator()(void* start) const { munmap(start, bytes); }

int Segment::FindNode() const {
  int node = kAnyNode;
  (void)get_mempolicy(&node, nullptr, 0, memory_.data(), MPOL_F_NODE | MPOL_F_ADDR);
  return node;
}

void Segment::Populate(const std::atomic<bool>& stop) const {
  for (size_t at = 0; at < memory_.size() && !stop; at += kPageBytes) {
    *static_cast<volatile std::byte*>(&memory_[at]) = std::byte{0};
  }
}

// A read maps a page of shared memory for writing too. Stores may be writing to the segment
// meanwhile, which does no harm, since what is read is not used.
ABSL_ATTRIBUTE_NO_SANITIZE_THREAD void Segment::FaultIn(const std::atomic<bool>& stop) const {
  for (size_t at = 0; at < memory_.size() && !stop; at += kPageBytes) {
    (void)*static_cast<const volatile std::byte*>(&memory_[at]);
  }
}

void RunOnNode(int node) {
  static std::atomic_flag warned;
  if (node != kAnyNode && numa_run_on_node(node) != 0 && !warned.test_and_set()) {
    spdlog::warn("{}; some of the host pool will be far from its GPU",
                 MessageOf(SystemError(fmt::format("cannot run on NUMA node {}", node))));
  }
}

}  // namespace kvdepot::memory
