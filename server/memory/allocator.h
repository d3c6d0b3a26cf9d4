#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <absl/synchronization/mutex.h>

#include <atomic>
#include <map>
#include <optional>

#include "common/limits.h"
#include "server/memory/catalog.h"
#include "server/memory/segment.h"

namespace kvdepot::memory {

class Allocator;

// The memory of one object: usually one extent, and several when no hole was large enough. It
// goes back to its allocator, which must outlive it, on destruction.
class Allocation {
 public:
  Allocation(Allocation&& other) noexcept;
  Allocation& operator=(Allocation&& other) noexcept;
  ~Allocation();

  size_t size() const;
  // The NUMA node of its first extent.
  int node() const { return node_; }

  // Requires that the other has the same size.
  void CopyFrom(const Allocation& other) const;

  // These two require a catalog. The first makes the contents, which must be complete, outlast the
  // daemon under this label. It returns false if the catalog is full.
  bool Label(std::string_view label);
  void SetHint(uint64_t hint);
  // Keeps the contents from outlasting the daemon after all. Requires that they have a label.
  void Unlabel();

  // Null if it is in several extents.
  std::byte* contiguous_start() const {
    return extents_.size() == 1 ? extents_[0].data() : nullptr;
  }

  // Calls visit(extent) for the parts of bytes [offset, offset + bytes), in order.
  template <typename Visitor>
  void ForEachExtent(size_t offset, size_t bytes, Visitor visit) const {
    for (const Extent& extent : extents_) {
      if (offset >= extent.size()) {
        offset -= extent.size();
        continue;
      }
      const size_t length = std::min(bytes, extent.size() - offset);
      visit(extent.subspan(offset, length));
      bytes -= length;
      if (bytes == 0) return;
      offset = 0;
    }
  }

 private:
  friend class Allocator;

  explicit Allocation(Allocator* owner) : owner_(owner) {}

  Allocator* owner_;
  absl::InlinedVector<Extent, 1> extents_;
  Catalog::Id record_ = Catalog::kNone;
  int node_ = kAnyNode;
};

// Hands out memory for objects of any mix of sizes. Since an object may be split, fragmentation
// never costs more than a 32nd of the memory. Thread-safe.
class Allocator {
 public:
  static constexpr size_t kAlignment = 256;
  static size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  // Before any other call. Every allocation then has a record in the catalog, from before its
  // first byte is written until before its memory is reused. The catalog must outlive this.
  void KeepRecordsIn(Catalog& catalog) { catalog_ = &catalog; }
  // Null unless that has been called.
  Catalog* catalog() const { return catalog_; }

  // Adds memory on a NUMA node, which touches no other segment. The catalog and the calls below
  // know it by its `number`. The parts that are `used`, in order, are for Adopt.
  void AddSegment(Extent memory, int node, uint32_t number = 0, std::span<const Extent> used = {});
  // Takes over the memory of a record that an earlier daemon has left.
  Allocation Adopt(Catalog::Id record, std::span<const Catalog::Place> places);

  // Prefers memory on `node`. Fails if something must be freed first; unless `use_any_hole` is set,
  // that may be only so that the object is not split into short extents.
  std::optional<Allocation> Allocate(size_t bytes, int node, bool use_any_hole = false);

  // For erasing. While `zeroing` is set, Allocate hands out only zeros. ZeroFreeMemory goes over
  // all that is free, a little at a time; it returns false if it has missed a retired segment.
  void SetZeroing(bool zeroing) { zeroing_ = zeroing; }
  bool ZeroFreeMemory();

  // Hands out no more of the segment's memory. What is in use there stays valid until it is freed.
  void Retire(uint32_t number);
  bool IsInRetiredSegment(const Allocation& allocation) const;
  // Whether nothing is in use in a retired segment any more. Only then may it be removed.
  bool IsDrained(uint32_t number) const;
  void RemoveSegment(uint32_t number);

  // The first leaves out the retired segments. The second does not, and so may exceed it.
  size_t capacity() const;
  size_t used_bytes() const;

 private:
  friend class Allocation;

  // Shorter extents slow copies down, so they are used only when holes have grown to a 32nd.
  static constexpr size_t kShortExtent = 64 * kKiB;

  struct SegmentState {
    Extent memory;
    uint32_t number;
    int node;
    std::optional<size_t> bytes_to_drain;  // Set once it is retired.
  };

  template <typename Segments>
  static auto& SegmentAt(Segments& segments, const std::byte* address) {
    return std::prev(segments.upper_bound(address))->second;
  }

  Catalog::Id Record(const Allocation& allocation, std::string_view label)
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Free(std::span<const Extent> extents) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Catalog* catalog_ = nullptr;
  std::atomic<bool> zeroing_ = false;

  mutable absl::Mutex mutex_;  // Taken before the catalog's.
  std::map<int, FreeList> free_by_node_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<const std::byte*, SegmentState> segments_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<uint32_t, const std::byte*> start_by_number_ ABSL_GUARDED_BY(mutex_);
  size_t capacity_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t free_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::memory
