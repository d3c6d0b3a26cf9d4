#pragma once

#include "server/depot/lower/deadline_pool.h"
#include "server/depot/lower/fetch.h"
#include "server/depot/options.h"
#include "server/depot/progress.h"

namespace kvdepot::depot {

// The tiers below the host pool, of which there may be none. Thread-safe.
class LowerTiers {
 public:
  // The cache must outlive it.
  explicit LowerTiers(cache::Cache& cache) : cache_(cache) {}

  // Once, before any other call.
  absl::Status Open(const Options& options);
  bool empty() const { return tiers_.empty(); }

  // Before the account's first store. May be slow.
  void Follow(const std::shared_ptr<const Account>& account);

  // Calls `done` by the request's deadline: at once if the tiers can add nothing, or are too busy.
  void Prefetch(Fetch::Request request, std::function<void(const Fetch&)> done);

  // Writes all that the host pool holds, the heads of prompts first. Slow.
  absl::Status Flush(const Progress& progress, absl::Time deadline);
  // Tries every tier, even after one has failed. Slow.
  absl::Status Purge(const Selection& selection);

  std::vector<LowerTier::Report> GetReport() const;

 private:
  cache::Cache& cache_;
  std::vector<std::unique_ptr<LowerTier>> tiers_;  // Nearest first.

  std::atomic<size_t> objects_in_fetches_ = 0;
  // Two pools, so that a lookup which the tiers cannot help does not wait behind others' reads.
  std::optional<DeadlinePool> readers_;
  std::optional<DeadlinePool> locators_;
};

}  // namespace kvdepot::depot
