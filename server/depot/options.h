#pragma once

#include <chrono>
#include <optional>

#include "server/cache/policy/policy.h"
#include "server/memory/budget.h"
#include "server/transfer/options.h"

namespace kvdepot::depot {

struct Options {
  uint64_t host_pool_bytes = 4 * kGiB;
  uint64_t host_segment_bytes = 256 * kMiB;
  std::optional<uint64_t> max_objects;
  cache::Policy::Name eviction = cache::Policy::Name::kAdaptive;
  std::chrono::milliseconds lease_time = std::chrono::seconds(30);
  transfer::Options transfer;

  memory::HostBudget budget() const {
    return {host_pool_bytes,
            max_objects.value_or(std::max<uint64_t>(host_pool_bytes / (16 * kKiB), 65536))};
  }
};

}  // namespace kvdepot::depot
