#include "server/depot/depot.h"

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include <random>

#include "common/status.h"
#include "common/text.h"
#include "server/cache/restorer.h"
#include "server/depot/store.h"

namespace kvdepot::depot {
namespace {

uint64_t FirstLeaseId() {
  std::random_device random;
  return std::uniform_int_distribution<uint64_t>(1, uint64_t{1} << 62)(random);
}

absl::StatusOr<layout::Grouping> GroupingOf(const AttachRequest& request) {
  if (request.layout) return layout::GroupLayers(*request.layout, request.chunk_tokens);
  if (request.chunk_tokens == 0 || request.chunk_tokens > limits::kChunkTokens) {
    return InvalidArgument("chunk_tokens must be from 1 to {} when there is no layout to tell it",
                           limits::kChunkTokens);
  }
  return layout::Grouping{.chunk_tokens = request.chunk_tokens};
}

std::string Describe(const Attachment& attachment) {
  const std::optional<uint32_t> rank = attachment.holder.rank;
  return fmt::format("worker {} ({} of {})", attachment.holder.attachment,
                     rank ? fmt::format("rank {}", *rank) : "the scheduler",
                     Quote(attachment.identity.name_space.model));
}

absl::Status AwaitNone(absl::FunctionRef<uint64_t()> count, const Progress& progress) {
  while (true) {
    const uint64_t left = count();
    if (!progress({.waiting_for = left})) return absl::CancelledError("the call was cancelled");
    if (left == 0) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(10));
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Depot>> Depot::Create(const Options& options) {
  KVD_RETURN_IF_ERROR(memory::CheckFits(options.budget(), memory::FindHostLimit()));
  KVD_ASSIGN_OR_RETURN(auto host_pool,
                       memory::HostPool::Create({.bytes = options.host_pool_bytes,
                                                 .segment_bytes = options.host_segment_bytes,
                                                 .path = options.host_pool_path,
                                                 .nodes = Devices::GpuNodes}));
  std::unique_ptr<Depot> depot(new Depot(options, std::move(host_pool)));
  KVD_RETURN_IF_ERROR(depot->tiers_.Open(options));
  depot->Restore();
  return depot;
}

void Depot::Restore() {
  if (host_pool_->catalog() == nullptr) return;
  cache::Restorer restorer(cache_, *host_pool_->catalog(), host_pool_->TakeRecovered());
  // The accounts come first, so that the tiers' purge generations are older than the objects.
  std::vector<std::shared_ptr<Account>> accounts;
  for (const cache::Space& space : restorer.Spaces()) {
    accounts.push_back(ledger_.Open(space.tenant, *space.description));
  }
  const cache::Restorer::Totals totals = restorer.Restore();
  spdlog::info("the pool in {} has kept {} objects, {} in all", Quote(options_.host_pool_path),
               totals.objects, FormatBytes(totals.bytes));
}

Depot::Depot(const Options& options, std::unique_ptr<memory::HostPool> host_pool)
    : options_(options),
      host_pool_(std::move(host_pool)),
      cache_(host_pool_->allocator(),
             {.max_objects = options.budget().max_objects,
              .policy = options.eviction,
              .may_decline = !options.has_disk() && !options.has_cluster()}),
      ledger_(cache_, tiers_, options.host_pool_bytes),
      devices_(options.transfer, *host_pool_, cache_),
      leases_(options.lease_time, FirstLeaseId()) {}

absl::StatusOr<std::shared_ptr<const Attachment>> Depot::Attach(AttachRequest request) {
  KVD_ASSIGN_OR_RETURN(layout::Grouping grouping, GroupingOf(request));
  const uint64_t bytes = request.memory.bytes();
  counters_.mapped_bytes += bytes;
  const auto unmap = [this, bytes](Attachment* unused) {
    unmapper_.Post([this, bytes, attachment = std::unique_ptr<Attachment>(unused)] {
      attachment->memory = {};
      attachment->account.reset();
      counters_.mapped_bytes -= bytes;
      if (attachment->on_unmapped) attachment->on_unmapped();
    });
  };
  const std::shared_ptr<Attachment> attachment(new Attachment, unmap);
  attachment->account = ledger_.Open(request.identity.tenant, request.identity.name_space);
  attachment->identity = std::move(request.identity);
  attachment->memory = std::move(request.memory);
  attachment->grouping = std::move(grouping);
  if (request.layout) attachment->holder.rank = request.rank;

  const absl::MutexLock lock(&mutex_);
  if (closed_) return absl::UnavailableError("the daemon is shutting down");
  KVD_RETURN_IF_ERROR(registry_.Add(attachment));
  spdlog::info("{} attached {}", Describe(*attachment), FormatBytes(bytes));
  if (const auto warning = request.layout ? SmallPoolWarning() : std::nullopt) {
    spdlog::warn("{}", *warning);
  }
  return attachment;
}

std::optional<std::string> Depot::SmallPoolWarning() const {
  const uint64_t kv_bytes = registry_.WorkerKvBytes();
  if (pool_bytes() >= kv_bytes) return std::nullopt;
  return fmt::format(
      "the host pool of {} is smaller than the {} of KV that the attached workers hold, so it "
      "keeps little that they do not; raise host_pool.size, for example to 40%",
      FormatBytes(pool_bytes()), FormatBytes(kv_bytes));
}

absl::Status Depot::Detach(const Key& attachment, std::function<void()> on_unmapped) {
  const absl::MutexLock lock(&mutex_);
  KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Attachment> found, registry_.Find(attachment));
  found->detached = true;
  found->on_unmapped = std::move(on_unmapped);
  leases().Forget(found->holder);
  registry_.Remove(*found);
  spdlog::info("{} detached", Describe(*found));
  return absl::OkStatus();
}

void Depot::Lookup(LookupRequest request, LookupCallback done) {
  auto answer = [this, attachment = request.attachment, second_try = request.second_try,
                 cancelled = request.cancelled, start = cache::Clock::now(),
                 done = std::move(done)](std::span<const Key> keys, const Fetch* fetch) {
    // Nobody would hear of the lease, and so nobody would release it.
    if (cancelled && *cancelled) return done(absl::CancelledError("the call was cancelled"));
    absl::StatusOr<LookupResult> result = LookupInHostPool(attachment, keys, second_try, fetch);
    if (result.ok()) counters_.lookups.ObserveSince(start);
    done(std::move(result));
  };
  std::vector<cache::Space> spaces;
  if (!tiers_.empty()) spaces = SpacesToFetch(request.attachment);
  if (spaces.empty()) return answer(request.keys, nullptr);
  // A shorter hit is of more use than an answer that comes too late.
  const absl::Duration time =
      std::min(absl::FromChrono(fetch_timeout_.load()), request.patience * 0.8);
  tiers_.Prefetch(
      {std::move(spaces), std::move(request.keys), absl::Now() + time},
      [answer = std::move(answer)](const Fetch& fetch) { answer(fetch.keys(), &fetch); });
}

std::vector<cache::Space> Depot::SpacesToFetch(const Key& attachment) {
  const absl::MutexLock lock(&mutex_);
  ExpireLeases();  // The fetch may need the room.
  const absl::StatusOr<std::shared_ptr<Attachment>> caller = registry_.Find(attachment);
  if (!caller.ok() || draining_) return {};
  std::vector<cache::Space> spaces;
  absl::flat_hash_set<Key> seen;
  for (const Attachment* rank : registry_.InstanceOf(**caller).ranks) {
    if (rank == nullptr) return {};
    std::ranges::copy_if(rank->spaces, std::back_inserter(spaces),
                         [&](const cache::Space& space) { return seen.insert(space.id).second; });
  }
  return spaces;
}

absl::StatusOr<LookupResult> Depot::LookupInHostPool(const Key& attachment,
                                                     std::span<const Key> keys, bool second_try,
                                                     const Fetch* fetch) {
  const absl::MutexLock lock(&mutex_);
  KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Attachment> caller, registry_.Find(attachment));
  KVD_ASSIGN_OR_RETURN(LookupResult result,
                       Lease(*caller, keys, fetch != nullptr ? fetch->host_hit() : UINT32_MAX));

  const uint64_t chunk_tokens = caller->grouping.chunk_tokens;
  const uint64_t asked_tokens = second_try ? 0 : keys.size() * chunk_tokens;
  lookup_tokens_ += asked_tokens;
  hit_tokens_ += result.hit_chunks * chunk_tokens;
  if (fetch != nullptr) fetch->CountHit(result.hit_chunks, caller->grouping.chunk_tokens);
  caller->account->CountLookup(asked_tokens, result.hit_chunks * chunk_tokens);
  spdlog::debug("worker {} hit {} of {} chunks", caller->holder.attachment, result.hit_chunks,
                keys.size());
  return result;
}

absl::StatusOr<LookupResult> Depot::Lease(const Attachment& caller, std::span<const Key> keys,
                                          uint32_t host_hit) {
  const Instance& instance = registry_.InstanceOf(caller);
  LookupResult result;
  std::vector<std::span<const cache::Space>> ranks;
  for (uint32_t rank = 0; rank < instance.ranks.size(); ++rank) {
    if (instance.ranks[rank] == nullptr) {
      result.absent_ranks.push_back(rank);
    } else {
      ranks.emplace_back(instance.ranks[rank]->spaces);
    }
  }
  if (!result.absent_ranks.empty() || draining_) return result;

  cache::Cache::Hit hit = cache_.Lookup(ranks, keys, host_hit);
  result.shared_chunks = hit.shared_chunks;
  if (hit.chunks == 0) return result;
  const auto warn = [this](const std::string& tenant) {
    counters_.warnings.Raise(fmt::format(
        "tenant {} holds so many leases that it loses hits; its workers must load or release each",
        Quote(tenant)));
  };
  const std::string& tenant = caller.identity.tenant;
  const absl::StatusOr<uint64_t> lease =
      leases().Grant(tenant, caller.holder, std::move(hit.ranks), cache::Clock::now(), warn);
  if (!lease.ok()) warn(tenant);
  KVD_ASSIGN_OR_RETURN(result.lease, lease);
  result.hit_chunks = hit.chunks;
  result.lease_time = leases_.lifetime();
  return result;
}

absl::Status Depot::Release(const Key& attachment, uint64_t lease, bool this_rank_only) {
  const absl::MutexLock lock(&mutex_);
  KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Attachment> caller, registry_.Find(attachment));
  return this_rank_only ? leases().ReleaseShare(caller->holder, lease)
                        : leases().Release(caller->holder, lease);
}

void Depot::Start(LoadRequest request, LoadCallback done) {
  const absl::StatusOr<std::shared_ptr<Attachment>> caller = Find(request.transfer.attachment);
  if (!caller.ok()) return done(caller.status());
  auto load = std::make_shared<Load>(*caller, std::move(request.transfer), request.by_layer, cache_,
                                     counters_, std::move(done));
  const absl::Status status = Accept(*load, (*caller)->holder, request.lease, request.keep_lease);
  if (!status.ok()) return load->Abort(status);
  (*caller)->memory.device->executor().Post(std::move(load));
}

absl::Status Depot::Accept(Load& load, const cache::LeaseTable::Holder& holder, uint64_t lease,
                           bool keep_lease) {
  KVD_RETURN_IF_ERROR(load.Accept());
  if (lease == 0) return absl::OkStatus();
  const absl::MutexLock lock(&mutex_);
  KVD_ASSIGN_OR_RETURN(cache::LeaseTable::Share share, leases().FindShare(holder, lease));
  load.Hold(std::move(share), [this, holder, lease, keep_lease] {
    if (keep_lease) return;
    const absl::MutexLock releasing(&mutex_);
    leases_.ReleaseShare(holder, lease).IgnoreError();  // It may have expired meanwhile.
  });
  return absl::OkStatus();
}

void Depot::Start(StoreRequest request, StoreCallback done) {
  const absl::StatusOr<std::shared_ptr<Attachment>> caller = Find(request.transfer.attachment);
  if (!caller.ok()) return done(caller.status());
  auto store = std::make_shared<Store>(*caller, std::move(request), options_.transfer.codec, cache_,
                                       counters_, std::move(done));
  if (draining_) return store->Shed();
  const absl::Status status = store->Accept();
  if (absl::IsResourceExhausted(status)) return store->Shed();
  if (!status.ok()) return store->Abort(status);
  (*caller)->memory.device->executor().Post(std::move(store));
}

void Depot::SetQuota(const std::string& tenant, std::optional<uint64_t> bytes) {
  {
    const absl::MutexLock lock(&mutex_);
    ExpireLeases();
  }
  cache_.SetQuota(tenant, bytes);
}

void Depot::SetTimeouts(const Options& options) {
  fetch_timeout_ = options.fetch_timeout;
  const absl::MutexLock lock(&mutex_);
  leases_.SetLifetime(options.lease_time);
}

absl::Status Depot::Flush(const Progress& progress, absl::Time deadline) {
  const uint64_t next = counters_.pending_stores.added();
  KVD_RETURN_IF_ERROR(
      AwaitNone([&] { return counters_.pending_stores.CountBelow(next); }, progress));
  return tiers_.Flush(progress, deadline);
}

absl::Status Depot::Drain(const Progress& progress) {
  draining_ = true;
  const auto promises = [this] {
    const absl::MutexLock lock(&mutex_);
    return draining_ ? leases().size() + counters_.pending.total() : 0;
  };
  KVD_RETURN_IF_ERROR(AwaitNone(promises, progress));
  return draining_ ? Flush(progress) : absl::AbortedError("an operator has resumed the daemon");
}

void Depot::Close() {
  host_pool_->Stop();
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  for (const auto& attachment : Attachments()) Detach(attachment->token).IgnoreError();
}

Depot::Report Depot::GetReport() {
  const absl::MutexLock lock(&mutex_);
  const size_t live_leases = leases().size();
  std::vector<std::string> warnings = counters_.warnings.List();
  if (auto warning = SmallPoolWarning()) warnings.push_back(*std::move(warning));
  return {.host_pool = host_pool_->GetReport(),
          .cache = cache_.GetReport(),
          .tiers = tiers_.GetReport(),
          .gpus = devices_.OpenGpus(),
          .instances = registry_.instances(),
          .attachments = registry_.attachments(),
          .leases = live_leases,
          .lookup_tokens = lookup_tokens_,
          .hit_tokens = hit_tokens_,
          .warnings = std::move(warnings)};
}

std::vector<std::shared_ptr<const Attachment>> Depot::Attachments() {
  const absl::MutexLock lock(&mutex_);
  return registry_.All();
}

absl::StatusOr<std::shared_ptr<Attachment>> Depot::Find(const Key& token) {
  const absl::MutexLock lock(&mutex_);
  ExpireLeases();  // The transfer that is coming may need the room.
  return registry_.Find(token);
}

void Depot::ExpireLeases() { leases_.Expire(cache::Clock::now()); }

cache::LeaseTable& Depot::leases() {
  ExpireLeases();
  return leases_;
}

}  // namespace kvdepot::depot
