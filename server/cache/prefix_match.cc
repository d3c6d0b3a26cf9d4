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

}  // namespace kvdepot::cache
