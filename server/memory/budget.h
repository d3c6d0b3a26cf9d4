// How much memory the daemon takes, and how much it may.

#pragma once

#include <absl/status/status.h>

#include <string>

#include "common/limits.h"
#include "server/memory/catalog.h"

namespace kvdepot::memory {

// A CUDA context's GPU memory. About; it depends on the GPU and the driver.
inline constexpr uint64_t kContextBytes = 300 * kMiB;

struct HostBudget {
  static constexpr uint64_t kIndexBytesPerObject = 256;  // With the eviction policy's history.
  static constexpr uint64_t kProgramBytes = 64 * kMiB;   // Without CUDA's libraries.

  uint64_t pool_bytes = 0;
  uint64_t max_objects = 0;
  uint64_t tier_bytes = 0;  // The lower tiers' buffers and index.
  bool has_catalog = false;

  uint64_t bytes() const {
    const uint64_t per_object = kIndexBytesPerObject + (has_catalog ? Catalog::kSlotBytes : 0);
    return pool_bytes + max_objects * per_object + tier_bytes + kProgramBytes;
  }
};

struct HostLimit {
  uint64_t bytes = 0;
  bool of_cgroup = false;  // If not, it is the machine's memory.

  // "the cgroup's limit of 8 GiB".
  std::string Describe() const;
};

// The tightest limit on this process.
HostLimit FindHostLimit();

// The kernel would otherwise kill the daemon, or a worker beside it, as the pool grows.
absl::Status CheckFits(const HostBudget& budget, const HostLimit& limit);

}  // namespace kvdepot::memory
