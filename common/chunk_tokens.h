#pragma once

#include <numeric>
#include <span>

#include "common/limits.h"
#include "kvdepot/layout.h"

namespace kvdepot {

// The fewest tokens that are whole blocks in every group; or, if that is past the limit, some
// number that is too.
inline uint64_t LeastChunkTokens(std::span<const EngineGroup> groups) {
  uint64_t least = 1;
  for (const EngineGroup& group : groups) {
    if (least <= limits::kChunkTokens) least = std::lcm(least, uint64_t{group.tokens_per_block});
  }
  return least;
}

}  // namespace kvdepot
