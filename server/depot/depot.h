#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>

#include "common/periodic.h"
#include "common/thread_pool.h"
#include "server/cache/cache.h"
#include "server/cache/lease_table.h"
#include "server/depot/counters.h"
#include "server/depot/devices.h"
#include "server/depot/gpu_survey.h"
#include "server/depot/insight/observer.h"
#include "server/depot/ledger.h"
#include "server/depot/load.h"
#include "server/depot/options.h"
#include "server/depot/purge/purger.h"
#include "server/depot/quotas.h"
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
    AbandonedCounts abandoned;
    std::vector<Devices::Report> gpus;
    uint64_t instances = 0;
    uint64_t attachments = 0;
    uint64_t leases = 0;
    uint64_t lookup_tokens = 0;
    uint64_t hit_tokens = 0;
    std::map<Totals::Label, Totals::Counts> totals;
    std::vector<std::string> warnings;
  };

  static absl::StatusOr<std::unique_ptr<Depot>> Create(const Options& options);

  // Import a worker's memory here before attaching it.
  Devices& devices() { return devices_; }
  // For operators.
  Ledger& ledger() { return ledger_; }
  const Directory& directory() const { return directory_; }
  Purger& purger() { return purger_; }
  OperatorPins& pins() { return pins_; }
  cache::Cache& cache() { return cache_; }

  absl::StatusOr<std::shared_ptr<const Attachment>> Attach(AttachRequest request);
  // Ends the attachment's leases and interrupts its transfers. If it succeeds, `on_unmapped` is
  // called, on another thread, once the copies have drained and the memory has been let go.
  absl::Status Detach(const Key& attachment, std::function<void()> on_unmapped = nullptr);

  // Answers at once, unless a lower tier may have more than the host pool.
  void Lookup(LookupRequest request, LookupCallback done);
  absl::Status Release(const Key& attachment, uint64_t lease, bool this_rank_only);
  // Answers at once, unless it is a prefetch.
  void Hint(HintRequest request, HintCallback done);
  // For each key, the bits of LocateRequest that hold. Does no I/O, and changes nothing.
  absl::StatusOr<std::vector<uint8_t>> Locate(const LocateRequest& request);

  void Start(LoadRequest request, LoadCallback done);
  void Start(StoreRequest request, StoreCallback done);

  // These two evict what a tenant holds beyond its quota. Call the first before serving.
  void Configure(const Options& options, const std::map<std::string, TenantLimits>& tenants);
  absl::Status SetQuota(const Quotas::Name& name, std::optional<uint64_t> bytes);
  Quotas::Table quotas() const { return quotas_.in_effect(); }

  // The remembered lookups whose request id is this, or else contains it; the oldest first. Fails
  // if there are none, or they are of several tenants.
  absl::StatusOr<std::vector<Observer::Record>> FindLookups(const std::string& request_id,
                                                            const std::string& tenant);
  // The chunks of that request's prompt, or those within its first `tokens`.
  absl::StatusOr<Selection> PromptOf(const std::string& request_id, const std::string& tenant,
                                     uint64_t tokens);
  // The hit rates from a quarter to eight times the pool. Takes seconds.
  absl::StatusOr<replay::Curve> Size(const std::function<bool()>& is_wanted);
  std::shared_ptr<RequestFeed> OpenRequestFeed();

  // Grows the host pool, or evicts what no longer fits and moves the rest out of the memory that is
  // given back. That waits for the leases and transfers which use it. If it is cancelled, the pool
  // has its new size, and the next call gives the memory back.
  absl::Status Resize(uint64_t bytes, const Progress& progress);
  uint64_t pool_bytes() const { return host_pool_->capacity(); }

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
  // Reads what earlier daemons have saved, and starts the periodic work.
  absl::Status Recover();
  // These two return the pause before their next run.
  absl::Duration FollowCluster();
  absl::Duration FreeExpired();

  memory::HostBudget BudgetFor(uint64_t pool_bytes) const;
  absl::Status EmptyRetiredSegments(const Progress& progress);

  // If it is for a store, the observer sees that.
  absl::StatusOr<std::shared_ptr<Attachment>> Find(const Key& token,
                                                   const StoreRequest* store = nullptr);
  // A pool that holds less than the engines' own caches do has little that they lack.
  std::optional<std::string> SmallPoolWarning() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Leases expire when someone looks, which is always before their pins could matter.
  void ExpireLeases() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  cache::LeaseTable& leases() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Has only the spaces and the chunk size; no spaces if a lookup would miss whatever is cached.
  Fetch::Request FetchFor(const Key& attachment, LookupRequest::Ranks asked);
  // `fetch` is what has been done for it, if anything.
  absl::StatusOr<LookupResult> LookupInHostPool(const LookupRequest& request, const Fetch* fetch,
                                                absl::Time start);
  // Counts a lookup, and remembers it for `kvdepot explain`.
  void Observe(const Attachment& caller, const LookupRequest& request, const AskedRanks& ranks,
               const Fetch* fetch, const LookupResult& result, absl::Time start)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<LookupResult> Lease(const Attachment& caller, const AskedRanks& ranks,
                                     std::span<const Key> keys,
                                     const cache::Cache::Context& context)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Accept(Load& load, const cache::LeaseTable::Holder& holder, uint64_t lease,
                      bool keep_lease);

  // Each member may use those above it.
  const Options options_;
  Counters counters_;
  const std::unique_ptr<memory::HostPool> host_pool_;
  cache::Cache cache_;
  PurgeLog purge_log_;
  LowerTiers tiers_{cache_, purge_log_};
  Notes notes_{tiers_, options_.host_pool_path};
  Directory directory_{notes_, tiers_, purge_log_, absl::FromChrono(options_.cluster.expiry)};
  Ledger ledger_{cache_, tiers_, directory_};
  OperatorPins pins_{cache_, notes_, options_.host_pool_bytes};
  Quotas quotas_{cache_, tiers_, notes_};
  // Unmapping is slow, and must not hold up an executor or an RPC.
  ThreadPool unmapper_{"unmapper", 1};
  Devices devices_;
  std::shared_ptr<const GpuSurvey> gpu_survey_;
  std::atomic<bool> draining_ = false;
  std::atomic_flag resizing_;
  std::atomic_flag sizing_;
  std::atomic<std::chrono::milliseconds> fetch_timeout_{options_.fetch_timeout};

  absl::Mutex mutex_;  // Taken before the cache's.
  Registry registry_ ABSL_GUARDED_BY(mutex_);
  Observer observer_ ABSL_GUARDED_BY(mutex_);
  cache::LeaseTable leases_ ABSL_GUARDED_BY(mutex_);
  uint64_t lookup_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t hit_tokens_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> closed_ = false;  // Set under the lock.

  Purger purger_;
  absl::Time next_expiry_ = absl::InfinitePast();  // Only FreeExpired uses it.
  std::optional<Periodic> follower_;
  std::optional<Periodic> expirer_;
};

}  // namespace kvdepot::depot
