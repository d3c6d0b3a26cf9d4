#pragma once

#include "server/depot/lower/deadline_pool.h"
#include "server/depot/lower/fetch.h"
#include "server/depot/options.h"
#include "server/depot/progress.h"

namespace kvdepot::depot {

// The tiers below the host pool, of which there may be none. Thread-safe.
class LowerTiers {
 public:
  using FetchCallback = std::function<void(const Fetch&)>;

  // How a purge has gone so far.
  struct Purged {
    absl::Status status;
    // Only the cluster's failure makes it an error.
    absl::StatusOr<Generations::Witness> witness = Generations::Witness();
  };

  // Both must outlive it.
  LowerTiers(cache::Cache& cache, const PurgeLog& log) : cache_(cache), log_(log) {}

  // Once, before any other call.
  absl::Status Open(const Options& options);
  bool empty() const { return tiers_.empty(); }
  // Null if there is none.
  LowerTier* disk() const {
    return empty() || tiers_.front()->shared() ? nullptr : tiers_.front().get();
  }
  LowerTier* cluster() const {
    return !empty() && tiers_.back()->shared() ? tiers_.back().get() : nullptr;
  }

  // Before the account's first store. May be slow.
  void Follow(const std::shared_ptr<const Account>& account);

  // Calls `done` by the request's deadline: at once if the tiers can add nothing, or are too busy.
  void StartFetch(Fetch::Request request, FetchCallback done);

  // Writes all that the host pool holds, or the most recently used prompts that fit. Slow.
  absl::Status Flush(const Progress& progress, absl::Time deadline);
  // These are slow, and try every tier, even after one has failed. The first renews the purge
  // tokens, and the second waits until the cluster's other daemons have had time to see that.
  Purged Purge(const std::set<PurgeTarget>& targets, bool with_cluster);
  absl::Status Confirm(const Purged& purged) const;
  // Adds what each tier has found to the milestone.
  absl::Status Run(const tiers::Sweep& sweep, bool with_cluster, Milestone& milestone);
  // See Generations::Refresh.
  absl::Status Refresh(const absl::Status& cluster_log_read);

  std::vector<LowerTier::Report> GetReport() const;
  AbandonedCounts abandoned() const;

 private:
  struct Job;

  // Queues the fetch's next batch, or ends it.
  void ReadOn(const std::shared_ptr<Job>& job, bool has_more);
  void Expire(Job& job);
  void Finish(Job& job);

  // A tier's own code would tell an operator's client that the daemon is gone, or has timed out.
  static absl::Status Failure(const LowerTier& tier, const std::string& cause);

  cache::Cache& cache_;
  const PurgeLog& log_;
  std::vector<std::unique_ptr<LowerTier>> tiers_;  // Nearest first.

  mutable absl::Mutex mutex_;
  AbandonedCounts abandoned_ ABSL_GUARDED_BY(mutex_);

  std::atomic<size_t> objects_in_fetches_ = 0;
  // Two pools, so that a lookup which the tiers cannot help does not wait behind others' reads.
  std::optional<DeadlinePool> readers_;
  std::optional<DeadlinePool> locators_;
};

}  // namespace kvdepot::depot
