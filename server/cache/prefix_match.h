#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace kvdepot::cache {

// How many of a prefix's last chunks a group needs in order to resume after it. Unset: all.
using Reach = std::optional<uint32_t>;

// The first chunk that is needed to resume after `chunks` chunks.
inline uint32_t FirstNeeded(Reach reach, uint32_t chunks) {
  return reach && *reach < chunks ? chunks - *reach : 0;
}

// The longest prefix, of at most `chunks`, at which every group has all that it needs. Gaps before
// a group's reach do not matter. Asks `has` about each group and chunk at most once; for a group
// that needs all, in order.
uint32_t LongestHit(std::span<const Reach> groups, uint32_t chunks,
                    absl::FunctionRef<bool(size_t group, uint32_t chunk)> has);

// Every length at which each group has all that it needs, in ascending order. `longest` is what
// LongestHit gave. Asks only about the groups with a reach.
std::vector<uint32_t> ResumableLengths(std::span<const Reach> groups, uint32_t longest,
                                       absl::FunctionRef<bool(size_t group, uint32_t chunk)> has);

}  // namespace kvdepot::cache
