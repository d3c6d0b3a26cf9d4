#pragma once

#include "server/cache/cache.h"
#include "server/depot/insight/lookup_record.h"
#include "server/depot/lower/fetch.h"
#include "server/depot/purge/purge_log.h"

namespace kvdepot::depot {

// What is known of a lookup that reached the cache.
struct MissEvidence {
  const cache::Cache& cache;
  const PurgeLog& purges;
  const Profile& profile;
  PurgeSubject subject;
  std::span<const Key> keys;
  uint32_t hit_chunks = 0;
  uint32_t shared_chunks = 0;
  const Fetch* fetch = nullptr;  // Null if there is no lower tier.
};

// Gives each chunk beyond the hit its reason. What nothing else explains was never seen.
Misses ExplainMisses(const MissEvidence& evidence);

}  // namespace kvdepot::depot
