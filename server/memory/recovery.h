// Takes over the host pool that an earlier daemon has left in a folder.

#pragma once

#include <map>

#include "server/memory/catalog.h"
#include "server/memory/pool_folder.h"

namespace kvdepot::memory {

struct Recovered {
  std::unique_ptr<Catalog> catalog;
  std::vector<Catalog::Id> records;  // All that the catalog still has. Each has a label.
  // For each segment that has been kept and mapped, the parts that those records hold, in order.
  std::map<uint32_t, std::vector<Extent>> used;
  size_t left_out = 0;  // Objects that lay beyond the pool's present size.
};

// `segments` is where each segment of the pool belongs. A pool that is damaged or too new is
// replaced by an empty one, with a line in the log.
absl::StatusOr<Recovered> Recover(const PoolFolder& folder, std::span<const Extent> segments);

}  // namespace kvdepot::memory
