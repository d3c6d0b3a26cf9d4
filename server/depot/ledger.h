#pragma once

#include <absl/synchronization/mutex.h>

#include <map>
#include <memory>
#include <vector>

#include "server/cache/cache.h"
#include "server/depot/account.h"
#include "server/depot/directory.h"

namespace kvdepot::depot {

// The accounts of the namespaces that are in use or cached. Its calls may be slow, and hold up no
// worker. Thread-safe.
class Ledger {
 public:
  struct Entry {
    std::shared_ptr<const Account> account;
    cache::Cache::Usage usage;
  };
  // What the lower tiers hold of one namespace.
  struct InTiers {
    Directory::Entry names;  // It has only the tenant's id if an earlier release stored it.
    uint64_t disk_bytes = 0;
    bool in_cluster = false;
  };

  // All three must outlive it.
  Ledger(cache::Cache& cache, LowerTiers& tiers, Directory& directory)
      : cache_(cache), tiers_(tiers), directory_(directory) {}

  // An account stays open while someone has it, or its namespace has objects. At the limit of
  // accounts, the one that has been idle longest is closed, and its objects are dropped.
  std::shared_ptr<Account> Open(const std::string& tenant, const Namespace& name_space,
                                const std::string& display_name);
  std::vector<Entry> List();
  std::map<Key, InTiers> ListTiers() const;
  // See Directory::Share.
  void ShareNames();

 private:
  // Returns the usage of each account that is left.
  std::map<Key, cache::Cache::Usage> CloseEmptyAccounts() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<Key> CloseIdlestAccount() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  cache::Cache& cache_;
  LowerTiers& tiers_;
  Directory& directory_;

  absl::Mutex mutex_;  // Taken before the cache's.
  // An account that only this has is idle.
  std::map<Key, std::shared_ptr<Account>> accounts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::depot
