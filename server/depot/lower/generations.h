#pragma once

#include <absl/synchronization/mutex.h>

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "server/cache/cache.h"
#include "server/depot/account.h"
#include "server/depot/purge/purge_log.h"
#include "server/tiers/tier.h"

namespace kvdepot::depot {

// Follows one tier's purge generation for each open account, and with it whether the tier is up.
// Thread-safe.
//
// An object may be written only under a generation that we knew when its store began. So what is
// left in this daemon cannot undo a purge, whichever daemon made it.
//
// The exception is a cluster that has lost all its keys, which also gives a new generation. A purge
// could have been lost with them. But a purge succeeds only once it has stood for some seconds, so
// a daemon that has never been out of touch for that long knows that it has missed none, and writes
// its older objects again. A refused connection counts as being in touch: no server is there.
class Generations {
 public:
  struct Stamp {
    bool Admits(const cache::Object& object) const { return object.epoch() >= since_epoch; }
    tiers::Record RecordOf(const cache::Space& space, const Key& key, bool coded,
                           const memory::Allocation* memory = nullptr) const {
      tiers::Record record{scope,
                           generation,
                           space.id,
                           key,
                           space.StoredBytes(coded),
                           memory,
                           coded ? space.object_bytes : 0};
      std::ranges::transform(space.id, mask, record.space.begin(), std::bit_xor());
      record.oldest = oldest;
      return record;
    }
    // Changes with each purge that covers its objects.
    uint64_t version() const { return absl::HashOf(generation, mask); }

    tiers::Scope scope;
    tiers::Generation generation = 0;
    uint32_t since_epoch = 0;
    Key mask{};           // See PurgeLog::Rekeying.
    uint32_t oldest = 0;  // See tiers::Record.
  };

  // Changes only if the tier loses its keys.
  using Witness = Key;

  // All three must outlive it.
  Generations(tiers::Tier& tier, cache::Cache& cache, const PurgeLog& log)
      : tier_(tier), cache_(cache), log_(log) {}

  // Does no I/O. Unset while the tier is down.
  std::optional<Stamp> Find(const Key& name_space, uint32_t salt) const;
  bool up() const { return up_; }
  // After a call that took too long. Nobody then waits for the tier until Refresh has reached it.
  void MarkDown(const absl::Status& cause);

  // These ask the tier. Call the first before the account's first store.
  void Follow(const std::shared_ptr<const Account>& account);
  // The tier is down unless this and `log_read`, the reading of its purge log, have succeeded.
  absl::Status Refresh(const absl::Status& log_read = absl::OkStatus());
  absl::StatusOr<Witness> Purge(const std::set<PurgeTarget>& targets);  // Those that have tokens.
  // After a purge of a shared tier: waits until the other daemons have seen it or are out of touch.
  absl::Status Confirm(const Witness& witness);

 private:
  struct Entry {
    std::weak_ptr<const Account> account;
    tiers::Scope scope;
    std::optional<Stamp> stamp;
    tiers::Lineage lineage;  // The last that was seen.
    uint32_t since_epoch = 0;
    // Up to when, since boot, no purge can have been missed. Unset after one of our own.
    std::optional<absl::Duration> in_touch;
    std::string tenant;
    std::vector<Key> model_ids;
  };

  absl::Status Learn(const std::vector<tiers::Scope>& scopes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(io_mutex_);
  absl::Status PurgeTier(const std::set<PurgeTarget>& targets)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(io_mutex_);
  absl::StatusOr<Witness> ReadWitness();
  std::vector<tiers::Scope> OpenScopes();

  tiers::Tier& tier_;
  cache::Cache& cache_;
  const PurgeLog& log_;
  std::atomic<bool> up_ = true;

  absl::Mutex io_mutex_;  // Keeps an old answer from replacing a newer one.
  mutable absl::Mutex mutex_;
  std::map<Key, Entry> entries_ ABSL_GUARDED_BY(mutex_);  // By namespace.
};

}  // namespace kvdepot::depot
