#include "server/cache/prefix_match.h"

#include <algorithm>
#include <vector>

namespace kvdepot::cache {

uint32_t LongestHit(std::span<const Reach> groups, uint32_t chunks,
                    absl::FunctionRef<bool(size_t group, uint32_t chunk)> has) {
  uint32_t hit = chunks;
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group]) continue;
    uint32_t run = 0;
    while (run < hit && has(group, run)) ++run;
    hit = run;
  }

  // A missing chunk rules out every prefix that ends within reach after it, so the hit falls back
  // to that chunk. Each group has all of [present_from[group], hit).
  std::vector<uint32_t> present_from(groups.size(), hit);
  for (uint32_t before = UINT32_MAX; hit < before;) {
    before = hit;
    for (size_t group = 0; group < groups.size(); ++group) {
      if (!groups[group]) continue;
      uint32_t& from = present_from[group];
      from = std::min(from, hit);
      while (from > FirstNeeded(groups[group], hit)) {
        if (!has(group, --from)) hit = from;
      }
    }
  }
  return hit;
}

std::vector<uint32_t> ResumableLengths(std::span<const Reach> groups, uint32_t longest,
                                       absl::FunctionRef<bool(size_t group, uint32_t chunk)> has) {
  std::vector<uint32_t> lengths;
  uint64_t next_possible = 1;
  for (uint32_t chunk = 0; chunk < longest; ++chunk) {
    for (size_t group = 0; group < groups.size(); ++group) {
      const Reach reach = groups[group];
      if (!reach) continue;
      const uint64_t out_of_reach = uint64_t{chunk} + *reach + 1;
      if (out_of_reach > next_possible && !has(group, chunk)) next_possible = out_of_reach;
    }
    if (chunk + 1 >= next_possible) lengths.push_back(chunk + 1);
  }
  return lengths;
}

}  // namespace kvdepot::cache
