#pragma once

#include <absl/synchronization/mutex.h>

#include <atomic>
#include <set>

#include "common/thread_pool.h"
#include "server/depot/ledger.h"
#include "server/depot/operator_pins.h"
#include "server/depot/purge/purge_log.h"
#include "server/depot/recent_warnings.h"

namespace kvdepot::depot {

// proto/kvdepot/v1/admin.proto explains each field.
struct PurgeRequest {
  Selection selection;
  std::string model;
  std::string salt;
  bool erase = false;
};

// Carries out this daemon's purges in every tier, and those of the cluster's other daemons in its
// host pool and on its disk. Its calls are slow, and hold up no worker. Thread-safe.
class Purger {
 public:
  // All must outlive it.
  struct Parts {
    cache::Cache& cache;
    LowerTiers& tiers;
    PurgeLog& log;
    const Notes& notes;
    Directory& directory;
    Ledger& ledger;
    OperatorPins& pins;
    RecentWarnings& warnings;
    std::function<void()> expire_leases;
  };

  explicit Purger(Parts parts) : parts_(std::move(parts)) {}
  ~Purger() { Close(); }

  // Reads the saved log, and catches up with the cluster's. Once, after the pool is restored.
  absl::Status Load();
  // Nothing that was stored or being stored when it began is found again.
  absl::Status Purge(const PurgeRequest& request, const Progress& progress);
  // Counts what that would drop.
  absl::Status Preview(const PurgeRequest& request, const Progress& progress);
  // Applies other daemons' purges, and has the tiers say whether they are up. Call it every second.
  absl::Status Follow();
  // Cuts erasures short. The next daemon takes them up.
  void Close() { closed_ = true; }

 private:
  using Entries = PurgeLog::Entries;
  using Targets = std::set<PurgeTarget>;

  Entries EntriesFor(const PurgeRequest& request) const;
  // The same entries; or if the log has no room for them, one for everything, which clears it.
  Entries WithinLimit(Entries entries) const;
  // The targets, and for those that are models their namespaces, as far as they are known.
  Targets WithNamespaces(const Entries& entries) const;
  void SweepHostPool(const Targets& targets, bool only_count, Milestone& milestone,
                     const Progress& progress);
  absl::Status SweepTiers(const Targets& targets, tiers::Sweep::Action action, bool with_cluster,
                          Milestone& milestone);

  // Makes the targets unreachable, and logs and saves the entries.
  LowerTiers::Purged Apply(const Entries& entries, bool is_own, Milestone& milestone,
                           const Progress& progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ApplyOthers(const Entries& entries) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status ReadClusterLog() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Unless the cluster had all of it at the last read.
  absl::Status WriteClusterLog() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Save() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  // Frees or erases what Apply has made unreachable.
  absl::Status CleanUp(const Entries& entries, bool with_cluster, Milestone& milestone,
                       const Progress& progress) ABSL_LOCKS_EXCLUDED(mutex_);
  void CleanUpLater(Entries entries);

  const Parts parts_;
  std::atomic<bool> closed_ = false;

  absl::Mutex erase_mutex_;  // One erasure at a time. Taken before the next.
  absl::Mutex mutex_;
  Entries unerased_ ABSL_GUARDED_BY(mutex_);
  std::string cluster_text_ ABSL_GUARDED_BY(mutex_);  // Its log at the last read.
  std::string own_text_ ABSL_GUARDED_BY(mutex_);
  uint64_t own_text_version_ ABSL_GUARDED_BY(mutex_) = 0;

  ThreadPool eraser_{"eraser", 1};  // Last, so that it is joined first.
};

}  // namespace kvdepot::depot
