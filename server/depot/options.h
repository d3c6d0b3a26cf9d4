#pragma once

#include <absl/time/time.h>

#include <chrono>
#include <optional>

#include "server/cache/policy/policy.h"
#include "server/memory/budget.h"
#include "server/tiers/options.h"
#include "server/transfer/options.h"

namespace kvdepot::depot {

// What the settings say of one tenant.
struct TenantLimits {
  std::optional<uint64_t> quota_bytes;
  std::optional<uint64_t> disk_quota_bytes;
  std::optional<absl::Duration> max_age;
};

struct Options {
  uint64_t host_pool_bytes = 4 * kGiB;
  std::string host_pool_path;  // Empty for a pool that ends with the daemon.
  uint64_t host_segment_bytes = 256 * kMiB;
  std::optional<uint64_t> max_objects;
  cache::Policy::Name eviction = cache::Policy::Name::kAdaptive;
  std::chrono::milliseconds lease_time = std::chrono::seconds(30);
  std::optional<absl::Duration> max_age;
  transfer::Options transfer;
  std::vector<std::string> disk_paths;
  tiers::DiskOptions disk;  // For each of those, but for its path.
  tiers::ClusterOptions cluster;
  tiers::EncryptionOptions encryption;
  std::chrono::milliseconds fetch_timeout = std::chrono::seconds(30);
  std::chrono::milliseconds flush_timeout = std::chrono::seconds(20);

  bool has_disk() const { return !disk_paths.empty(); }
  std::vector<tiers::DiskOptions> disk_folders() const {
    std::vector folders(disk_paths.size(), disk);
    for (size_t i = 0; i < folders.size(); ++i) folders[i].path = disk_paths[i];
    return folders;
  }
  bool has_cluster() const { return !cluster.addresses.empty() || !cluster.helper.empty(); }
  // About what the daemon takes on each GPU in use. The GPU's page tables take 8 bytes for each
  // 4 KiB that is pinned.
  uint64_t gpu_bytes() const {
    return memory::kContextBytes + transfer.gpu_staging_bytes + transfer.gpu_cache_bytes +
           host_pool_bytes / 512;
  }
  memory::HostBudget budget() const {
    constexpr uint64_t kBytesPerObject = 16 * kKiB;
    uint64_t tier_bytes = tiers::MemoryFor(cluster);
    for (const tiers::DiskOptions& folder : disk_folders()) tier_bytes += tiers::MemoryFor(folder);
    return {host_pool_bytes,
            max_objects.value_or(std::max<uint64_t>(host_pool_bytes / kBytesPerObject, 65536)),
            tier_bytes, !host_pool_path.empty()};
  }
};

}  // namespace kvdepot::depot
