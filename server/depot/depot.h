#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>

#include "common/thread_pool.h"
#include "server/cache/cache.h"
#include "server/cache/lease_table.h"
#include "server/depot/counters.h"
#include "server/depot/devices.h"
#include "server/depot/ledger.h"
#include "server/depot/load.h"
#include "server/depot/options.h"
#include "server/depot/registry.h"
#include "server/depot/requests.h"

namespace kvdepot::depot {

// What a lookup, a load and a store do. Thread-safe, and no worker's call waits for a copy.
class Depot {
 public:
  struct Report {
    memory::HostPool::Report host_pool;
    cache::Cache::Report cache;
    std::vector<LowerTier::Report> tiers;
    std::vector<Devices::Report> gpus;
    uint64_t instances = 0;
    uint64_t attachments = 0;
    uint64_t leases = 0;
    uint64_t lookup_tokens = 0;
    uint64_t hit_tokens = 0;
    std::vector<std::string> warnings;
  };

  static absl::StatusOr<std::unique_ptr<Depot>> Create(const Options& options);

  // Import a worker's memory here before attaching it.
  Devices& devices() { return devices_; }
  // For operators.
  Ledger& ledger() { return ledger_; }
  cache::Cache& cache() { return cache_; }

  absl::StatusOr<std::shared_ptr<const Attachment>> Attach(AttachRequest request);
  // Ends the attachment's leases and interrupts its transfers. If it succeeds, `on_unmapped` is
  // called, on another thread, once the copies have drained and the memory has been let go.
  absl::Status Detach(const Key& attachment, std::function<void()> on_unmapped = nullptr);

  // Answers at once, unless a lower tier may have more than the host pool.
  void Lookup(LookupRequest request, LookupCallback done);
  absl::Status Release(const Key& attachment, uint64_t lease, bool this_rank_only);

  void Start(LoadRequest request, LoadCallback done);
  void Start(StoreRequest request, StoreCallback done);

  // Evicts what the tenant holds beyond it.
  void SetQuota(const std::string& tenant, std::optional<uint64_t> bytes);

  // Grows the host pool, or evicts what no longer fits and moves the rest out of the memory that is
  // given back. That waits for the leases and transfers which use it. If it is cancelled, the pool
  // has its new size, and the next call gives the memory back.
  absl::Status Resize(uint64_t bytes, const Progress& progress);
  uint64_t pool_bytes() const { return host_pool_->capacity(); }

  // Takes lease_time and fetch_timeout from these.
  void SetTimeouts(const Options& options);

  // Waits for the stores that are under way, and writes the host pool to the lower tiers.
  absl::Status Flush(const Progress& progress, absl::Time deadline = absl::InfiniteFuture());
  // From now until Resume, lookups miss and stores are shed. Waits for the leases and transfers
  // that are left, and flushes.
  absl::Status Drain(const Progress& progress);
  void Resume() { draining_ = false; }
  bool draining() const { return draining_; }
  // Whether some of the host pool can be used yet.
  bool HasPool() const { return host_pool_->GetReport().ready_bytes > 0; }

  // Detaches everyone and refuses newcomers. Call it, and let all callbacks come, before
  // destruction.
  void Close();

  Report GetReport();
  // They stay mapped while the result lives.
  std::vector<std::shared_ptr<const Attachment>> Attachments();
  const Counters& counters() const { return counters_; }

 private:
  Depot(const Options& options, std::unique_ptr<memory::HostPool> host_pool);

  // Brings back what an earlier daemon has left in a surviving pool.
  void Restore();

  memory::HostBudget BudgetFor(uint64_t pool_bytes) const;
  absl::Status EmptyRetiredSegments(const Progress& progress);

  absl::StatusOr<std::shared_ptr<Attachment>> Find(const Key& token);
  // A pool that holds less than the engines' own caches do has little that they lack.
  std::optional<std::string> SmallPoolWarning() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Leases expire when someone looks, which is always before their pins could matter.
  void ExpireLeases() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  cache::LeaseTable& leases() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Of every rank, each once. Empty if the lookup will miss whatever is cached.
  std::vector<cache::Space> SpacesToFetch(const Key& attachment);
  // `fetch` is what has been done for it, if anything.
  absl::StatusOr<LookupResult> LookupInHostPool(const Key& attachment, std::span<const Key> keys,
                                                bool second_try, const Fetch* fetch);
  absl::StatusOr<LookupResult> Lease(const Attachment& caller, std::span<const Key> keys,
                                     uint32_t host_hit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Accept(Load& load, const cache::LeaseTable::Holder& holder, uint64_t lease,
                      bool keep_lease);

  // Each member may use those above it.
  const Options options_;
  Counters counters_;
  const std::unique_ptr<memory::HostPool> host_pool_;
  cache::Cache cache_;
  LowerTiers tiers_{cache_};
  Ledger ledger_;
  // Unmapping is slow, and must not hold up an executor or an RPC.
  ThreadPool unmapper_{"unmapper", 1};
  Devices devices_;
  std::atomic<bool> draining_ = false;
  std::atomic_flag resizing_;
  std::atomic<std::chrono::milliseconds> fetch_timeout_{options_.fetch_timeout};

  absl::Mutex mutex_;  // Taken before the cache's.
  Registry registry_ ABSL_GUARDED_BY(mutex_);
  cache::LeaseTable leases_ ABSL_GUARDED_BY(mutex_);
  uint64_t lookup_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t hit_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace kvdepot::depot
