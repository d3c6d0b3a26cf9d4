#pragma once

#include <absl/time/clock.h>

#include <algorithm>
#include <map>
#include <string>

namespace kvdepot::cache {

// How long after its store an object may hit. A tenant has the shorter of the two limits.
struct MaxAges {
  absl::Duration Of(const std::string& tenant) const {
    const auto own = by_tenant.find(tenant);
    return own == by_tenant.end() ? for_all : std::min(for_all, own->second);
  }

  // The least Provenance::stored_at that has not expired; 0 if nothing does.
  uint32_t OldestOf(const std::string& tenant) const {
    const absl::Duration age = Of(tenant);
    if (age == absl::InfiniteDuration()) return 0;
    return static_cast<uint32_t>(absl::ToUnixSeconds(absl::Now() - age) + 1);
  }

  absl::Duration shortest() const {
    absl::Duration least = for_all;
    for (const auto& [tenant, age] : by_tenant) least = std::min(least, age);
    return least;
  }

  absl::Duration for_all = absl::InfiniteDuration();
  std::map<std::string, absl::Duration> by_tenant;
};

}  // namespace kvdepot::cache
