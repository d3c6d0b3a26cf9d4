#pragma once

#include <absl/synchronization/mutex.h>

#include <map>
#include <optional>

#include "server/cache/cache.h"
#include "server/depot/account.h"
#include "server/depot/selection.h"
#include "server/tiers/tier.h"

namespace kvdepot::depot {

// Follows one tier's purge generation for each open account, and with it whether the tier is up.
// Thread-safe.
//
// An object may be written only under a generation that we knew when its store began. So what is
// left in this daemon cannot undo a purge, whichever daemon made it.
class Generations {
 public:
  struct Stamp {
    bool Admits(const cache::Object& object) const { return object.epoch() >= since_epoch; }
    tiers::Record RecordOf(const cache::Space& space, const Key& key, bool coded,
                           const memory::Allocation* memory = nullptr) const {
      return {scope,
              generation,
              space.id,
              key,
              space.StoredBytes(coded),
              memory,
              coded ? space.object_bytes : 0};
    }

    tiers::Scope scope;
    tiers::Generation generation = 0;
    uint32_t since_epoch = 0;
  };

  // Both must outlive it.
  Generations(tiers::Tier& tier, cache::Cache& cache) : tier_(tier), cache_(cache) {}

  // Does no I/O. Unset while the tier is down.
  std::optional<Stamp> Find(const Key& name_space) const;
  bool up() const { return up_; }
  // After a call that took too long. Nobody then waits for the tier until Refresh has reached it.
  void MarkDown(const absl::Status& cause);

  // These ask the tier. Call the first before the account's first store.
  void Follow(const std::shared_ptr<const Account>& account);
  absl::Status Refresh();
  absl::Status Purge(const Selection& selection);

 private:
  struct Entry {
    std::weak_ptr<const Account> account;
    tiers::Scope scope;
    std::optional<Stamp> stamp;
  };

  absl::Status Learn(const std::vector<tiers::Scope>& scopes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(io_mutex_);
  absl::Status PurgeTier(const Selection& selection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(io_mutex_);
  std::vector<tiers::Scope> OpenScopes();

  tiers::Tier& tier_;
  cache::Cache& cache_;
  std::atomic<bool> up_ = true;

  absl::Mutex io_mutex_;  // Keeps an old answer from replacing a newer one.
  mutable absl::Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);  // By namespace.
};

}  // namespace kvdepot::depot
