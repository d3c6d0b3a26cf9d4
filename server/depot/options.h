#pragma once

#include <chrono>
#include <optional>

#include "server/cache/policy/policy.h"
#include "server/memory/budget.h"
#include "server/tiers/options.h"
#include "server/transfer/options.h"

namespace kvdepot::depot {

struct Options {
  uint64_t host_pool_bytes = 4 * kGiB;
  std::string host_pool_path;  // Empty for a pool that ends with the daemon.
  uint64_t host_segment_bytes = 256 * kMiB;
  std::optional<uint64_t> max_objects;
  cache::Policy::Name eviction = cache::Policy::Name::kAdaptive;
  std::chrono::milliseconds lease_time = std::chrono::seconds(30);
  transfer::Options transfer;
  tiers::DiskOptions disk;
  tiers::ClusterOptions cluster;
  std::chrono::milliseconds fetch_timeout = std::chrono::seconds(2);
  std::chrono::milliseconds flush_timeout = std::chrono::seconds(20);

  bool has_disk() const { return !disk.path.empty(); }
  bool has_cluster() const { return !cluster.addresses.empty(); }
  // About what the daemon takes on each GPU in use. The GPU's page tables take 8 bytes for each
  // 4 KiB that is pinned.
  uint64_t gpu_bytes() const {
    return memory::kContextBytes + transfer.gpu_staging_bytes + transfer.gpu_cache_bytes +
           host_pool_bytes / 512;
  }
  memory::HostBudget budget() const {
    constexpr uint64_t kBytesPerObject = 16 * kKiB;
    return {host_pool_bytes,
            max_objects.value_or(std::max<uint64_t>(host_pool_bytes / kBytesPerObject, 65536)),
            tiers::MemoryFor(disk) + tiers::MemoryFor(cluster), !host_pool_path.empty()};
  }
};

}  // namespace kvdepot::depot
