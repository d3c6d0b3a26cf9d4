#pragma once

#include <map>

#include "server/cache/cache.h"

namespace kvdepot::cache {

// Rebuilds an empty cache's index from the catalog of a pool that an earlier daemon has left.
class Restorer {
 public:
  struct Totals {
    uint64_t objects = 0;
    uint64_t bytes = 0;
  };

  // `records` are all of the catalog's. The cache and the catalog must outlive it.
  Restorer(Cache& cache, memory::Catalog& catalog, std::span<const memory::Catalog::Id> records);

  // Those that Restore will bring back, each once.
  std::vector<Space> Spaces() const;

  // The objects count as stored now, and are never written to a tier that other daemons purge.
  // What belongs to no space, because a purge had begun, is freed. Call it once.
  Totals Restore();

 private:
  // Returns null if the record has been dropped.
  Object* Insert(memory::Catalog::Id id, Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);

  Cache& cache_;
  memory::Catalog& catalog_;
  OpenShelves open_;
  std::map<uint64_t, Shelf*> shelves_;                             // By serial number.
  std::vector<std::pair<uint64_t, memory::Catalog::Id>> objects_;  // With the time of last use.
};

}  // namespace kvdepot::cache
