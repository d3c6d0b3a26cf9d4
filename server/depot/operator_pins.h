#pragma once

#include <absl/synchronization/mutex.h>

#include <map>

#include "server/cache/cache.h"
#include "server/depot/notes.h"
#include "server/depot/progress.h"
#include "server/depot/selection.h"

namespace kvdepot::depot {

// The chunks that an operator keeps from eviction. A pin is on the key, so it holds again when the
// chunk comes back from the disk after a restart. Calls may be slow. Thread-safe.
class OperatorPins {
 public:
  // Both must outlive it.
  OperatorPins(cache::Cache& cache, const Notes& notes, uint64_t pool_bytes)
      : cache_(cache), notes_(notes), pool_bytes_(pool_bytes) {}

  absl::Status Load();
  // Pins what is cached now, unless that would leave too little for new stores.
  absl::Status Pin(const Selection& selection, const Progress& progress);
  absl::Status Unpin(const Selection& selection, const Progress& progress);
  // For namespaces that have been purged.
  void Forget(absl::FunctionRef<bool(const tiers::Scope&)> is_purged);
  // Fails, and changes nothing, if what is pinned would leave too little of such a pool.
  absl::Status SetPoolBytes(uint64_t bytes);

 private:
  using KeySet = absl::flat_hash_set<Key>;
  using Pinned = std::map<tiers::Scope, cache::Index::PinnedKeys>;

  absl::Status CheckFits(uint64_t more_bytes, uint64_t pool_bytes) const;
  void Replace(const tiers::Scope& scope, KeySet keys) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Makes the objects agree with the keys, and saves those.
  absl::Status Apply(const Selection& selection, const Progress& progress)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Save() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  cache::Cache& cache_;
  const Notes& notes_;

  absl::Mutex mutex_;
  uint64_t pool_bytes_ ABSL_GUARDED_BY(mutex_);
  Pinned pinned_ ABSL_GUARDED_BY(mutex_);  // No set is empty.
};

}  // namespace kvdepot::depot
