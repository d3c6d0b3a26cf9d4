#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>

#include <cstddef>
#include <optional>
#include <span>

namespace kvdepot::memory {

using Extent = std::span<std::byte>;

// Free memory, with neighbours joined. Not thread-safe.
class FreeList {
 public:
  void Add(Extent extent);

  // Takes `bytes` from the smallest extent that has them; failing that, all of the largest extent
  // if it has at least `least_bytes`.
  std::optional<Extent> Take(size_t bytes, size_t least_bytes);
  // Takes all the extents that start in `range`, and returns their bytes.
  size_t TakeAll(Extent range);
  // Takes at most `bytes` of the first free memory at or after `address`.
  std::optional<Extent> TakeFrom(std::byte* address, size_t bytes);

 private:
  void Insert(Extent extent);
  void Erase(Extent extent);

  // The same extents twice. No two touch.
  absl::btree_map<std::byte*, size_t> by_address_;
  absl::btree_set<std::pair<size_t, std::byte*>> by_size_;
};

}  // namespace kvdepot::memory
