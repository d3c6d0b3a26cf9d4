#pragma once

#include <span>

#include "server/cache/cache.h"

namespace kvdepot::cache {

// Finds the chunks of a load among the objects of its lease, without the index or its lock.
class LeasedChunks {
 public:
  LeasedChunks() = default;
  // `share` is one rank's part of a hit. It and `keys` must outlive this.
  LeasedChunks(const Pins& share, const Space& space, std::span<const Key> keys);

  // The object of keys[chunk]. Null if the lease does not have it, or it has been purged.
  const Object* Find(size_t chunk) const;

 private:
  std::span<const Object* const> objects_;  // Consecutive chunks of the prompt.
  std::span<const Key> keys_;
  ptrdiff_t offset_ = 0;  // From a key's index to its object's.
};

}  // namespace kvdepot::cache
