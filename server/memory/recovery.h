// Takes over the host pool that an earlier daemon has left in a folder.

#pragma once

#include <map>

#include "server/memory/catalog.h"
#include "server/memory/pool_folder.h"

namespace kvdepot::memory {

struct Recovered {
  struct Kept {
    Segment segment;           // Its file is mapped.
    std::vector<Extent> used;  // The parts that the records hold, in order.
  };

  std::unique_ptr<Catalog> catalog;
  std::vector<Catalog::Id> records;   // All that the catalog still has. Each has a label.
  std::map<uint32_t, Kept> segments;  // Those that hold objects. The others' files are removed.
  size_t left_out = 0;                // Objects that lay beyond the pool's present size.
};

// Keeps segments of up to `segment_bytes` each, and up to `bytes` in all. A pool that is damaged or
// too new is replaced by an empty one, with a line in the log.
absl::StatusOr<Recovered> Recover(const PoolFolder& folder, uint64_t bytes, uint64_t segment_bytes);

}  // namespace kvdepot::memory
