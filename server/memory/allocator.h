#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/synchronization/mutex.h>

#include <map>
#include <optional>

#include "common/limits.h"
#include "server/memory/catalog.h"
#include "server/memory/free_list.h"

namespace kvdepot::memory {

inline constexpr int kAnyNode = -1;

class Allocator;

// The memory of one object: usually one extent, and several when no hole was large enough. It
// goes back to its allocator, which must outlive it, on destruction.
class Allocation {
 public:
  Allocation(Allocation&& other) noexcept;
  Allocation& operator=(Allocation&& other) noexcept;
  ~Allocation();

  size_t size() const;

  // These two require a catalog. The first makes the contents, which must be complete, outlast the
  // daemon under this label. It returns false if the catalog is full.
  bool Label(std::string_view label);
  void SetHint(uint64_t hint);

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
};

// Hands out memory for objects of any mix of sizes. Since an object may be split, fragmentation
// never costs more than a 32nd of the memory. Thread-safe.
class Allocator {
 public:
  static constexpr size_t kAlignment = 256;
  static size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  // Before any other call. Every allocation then has a record in the catalog, from before its
  // first byte is written until before its memory is reused. `segments` are in order of address,
  // and give each its number. Both must outlive this.
  void KeepRecordsIn(Catalog& catalog, std::span<const Extent> segments);
  // Null unless that has been called.
  Catalog* catalog() const { return catalog_; }

  // Adds memory on a NUMA node. An extent spans two segments only if they touch. The parts that
  // are `used`, in order, are for Adopt.
  void AddSegment(Extent segment, int node, std::span<const Extent> used = {});
  // Takes over the memory of a record that an earlier daemon has left.
  Allocation Adopt(Catalog::Id record, std::span<const Catalog::Place> places);

  // Prefers memory on `node`. Fails if something must be freed first; unless `use_any_hole` is set,
  // that may be only so that the object is not split into short extents.
  std::optional<Allocation> Allocate(size_t bytes, int node, bool use_any_hole = false);

  size_t capacity() const;
  size_t used_bytes() const;

 private:
  friend class Allocation;

  // Shorter extents slow copies down, so they are used only when holes have grown to a 32nd.
  static constexpr size_t kShortExtent = 64 * kKiB;

  Catalog::Id Record(const Allocation& allocation, std::string_view label);
  void Free(std::span<const Extent> extents);
  void FreeLocked(std::span<const Extent> extents) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Catalog* catalog_ = nullptr;
  std::span<const Extent> segments_;

  mutable absl::Mutex mutex_;  // Taken before the catalog's.
  std::map<int, FreeList> free_by_node_ ABSL_GUARDED_BY(mutex_);
  absl::btree_map<const std::byte*, FreeList*> list_by_segment_ ABSL_GUARDED_BY(mutex_);
  size_t capacity_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t used_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::memory
