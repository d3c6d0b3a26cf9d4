#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <map>
#include <memory>
#include <optional>

#include "server/cache/sweep.h"
#include "server/depot/account.h"
#include "server/depot/lower/lower_tiers.h"
#include "server/depot/progress.h"
#include "server/depot/selection.h"

namespace kvdepot::depot {

// The accounts of the namespaces that are in use or cached, and what an operator does to them. Its
// calls may be slow, and hold up no worker. Thread-safe.
class Ledger {
 public:
  struct Entry {
    std::shared_ptr<const Account> account;
    cache::Cache::Usage usage;
    bool never_hit = false;  // It has been written for long, and never been hit.
  };

  // The cache and the tiers must outlive it.
  Ledger(cache::Cache& cache, LowerTiers& tiers, uint64_t pool_bytes)
      : cache_(cache), tiers_(tiers), pool_bytes_(pool_bytes) {}

  // An account stays open while someone has it, or its namespace has objects. At the limit of
  // accounts, the one that has been idle longest is closed, and its objects are dropped.
  std::shared_ptr<Account> Open(const std::string& tenant, const Namespace& name_space);

  std::vector<Entry> List();

  // In every tier. Nothing that was stored or being stored when it began is found again.
  absl::Status Purge(const Selection& selection, const Progress& progress);

  // Keeps what is cached now from eviction, unless that would leave too little for new stores.
  absl::Status Pin(const Selection& selection, const Progress& progress);
  absl::Status Unpin(const Selection& selection, const Progress& progress);

  // Fails, and changes nothing, if what is pinned would leave too little of such a pool.
  absl::Status SetPoolBytes(uint64_t bytes);

 private:
  // Counts the objects of `selection` as pinned too.
  absl::Status CheckPinsFit(const Selection& selection, uint64_t pool_bytes);
  void Sweep(const Selection& selection, cache::Sweep::Action action, const Progress& progress);
  // Returns the usage of each account that is left.
  std::map<Key, cache::Cache::Usage> CloseEmptyAccounts() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<Key> CloseIdlestAccount() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  cache::Cache& cache_;
  LowerTiers& tiers_;
  std::atomic<uint64_t> pool_bytes_;

  absl::Mutex pin_mutex_;  // Held from CheckPinsFit until what it allowed is done.
  absl::Mutex mutex_;      // Taken before the cache's.
  // An account that only this has is idle.
  std::map<Key, std::shared_ptr<Account>> accounts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::depot
