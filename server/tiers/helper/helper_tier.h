// A cluster tier on whatever store a helper process serves.

#pragma once

#include "server/tiers/tier.h"

namespace kvdepot::tiers::helper {

// As OpenCluster, Probe and MemoryFor, for options that name a helper.
absl::StatusOr<std::unique_ptr<Tier>> Open(const ClusterOptions& options);
std::vector<Finding> Probe(const ClusterOptions& options);
uint64_t MemoryBytes();

}  // namespace kvdepot::tiers::helper
