#include "server/depot/depot.h"

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include <random>

#include "common/status.h"
#include "common/text.h"
#include "server/cache/restorer.h"
#include "server/cache/sweep.h"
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
                     Quote(attachment.account->name()));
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
  const auto survey = std::make_shared<GpuSurvey>();
  KVD_ASSIGN_OR_RETURN(auto host_pool,
                       memory::HostPool::Create({.bytes = options.host_pool_bytes,
                                                 .segment_bytes = options.host_segment_bytes,
                                                 .path = options.host_pool_path,
                                                 .nodes = [survey] { return survey->Run(); }}));
  std::unique_ptr<Depot> depot(new Depot(options, std::move(host_pool)));
  depot->gpu_survey_ = survey;
  KVD_RETURN_IF_ERROR(depot->tiers_.Open(options));
  KVD_RETURN_IF_ERROR(depot->Recover());
  return depot;
}

absl::Status Depot::Recover() {
  KVD_RETURN_IF_ERROR(directory_.Load());
  KVD_RETURN_IF_ERROR(pins_.Load());
  KVD_RETURN_IF_ERROR(quotas_.Load());
  Restore();
  KVD_RETURN_IF_ERROR(purger_.Load());
  ledger_.ShareNames();
  if (!tiers_.empty()) follower_.emplace("follow-purges", [this] { return FollowCluster(); });
  expirer_.emplace("expirer", [this] { return FreeExpired(); });
  return absl::OkStatus();
}

absl::Duration Depot::FollowCluster() {
  if (!purger_.Follow().ok()) return absl::Milliseconds(350);
  ledger_.ShareNames();
  return absl::Seconds(1);
}

absl::Duration Depot::FreeExpired() {
  constexpr absl::Duration kPause = absl::Seconds(1);
  const cache::MaxAges ages = cache_.max_ages();
  if (ages.shortest() == absl::InfiniteDuration() || absl::Now() < next_expiry_) return kPause;
  next_expiry_ = absl::Now() + std::min(ages.shortest() / 8, absl::Minutes(1));

  absl::flat_hash_map<const cache::Space*, uint32_t> oldest;
  cache::Sweep sweep(
      cache_,
      [&](const cache::Space& space) { return (oldest[&space] = ages.OldestOf(space.tenant)) > 0; },
      cache::Sweep::Action::kExpire,
      [&](const cache::Object& object) {
        return object.provenance().stored_at < oldest.at(&object.shelf().space);
      });
  while (!sweep.done() && !closed_) sweep.Step();
  return kPause;
}

void Depot::Restore() {
  if (host_pool_->catalog() == nullptr) return;
  cache::Restorer restorer(cache_, *host_pool_->catalog(), host_pool_->TakeRecovered());
  // The accounts come first, so that the tiers' purge generations are older than the objects.
  std::vector<std::shared_ptr<Account>> accounts;
  Directory::Entries names = directory_.entries();
  for (const cache::Space& space : restorer.Spaces()) {
    accounts.push_back(
        ledger_.Open(space.tenant, *space.description, names[space.name_space].display_name));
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
              .may_decline = !options.has_disk() && !options.has_cluster(),
              .remembered_losses = ObserverLimits(options.host_pool_bytes).losses}),
      devices_(options.transfer, *host_pool_, cache_),
      observer_(cache_, options.host_pool_bytes, options.has_disk() || options.has_cluster()),
      leases_(options.lease_time, FirstLeaseId()),
      purger_({cache_, tiers_, purge_log_, notes_, directory_, ledger_, pins_, counters_.warnings,
               [this] {
                 const absl::MutexLock lock(&mutex_);
                 ExpireLeases();
               }}) {}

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
  attachment->account = ledger_.Open(request.identity.tenant, request.identity.name_space,
                                     request.identity.display_name);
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
  const auto on_admitted = [this, holder, lease, keep_lease] {
    if (keep_lease) return;
    const absl::MutexLock releasing(&mutex_);
    leases_.ReleaseShare(holder, lease).IgnoreError();  // It may have expired meanwhile.
  };
  load.Hold(std::move(share), on_admitted, leases_.on_loaded(lease));
  return absl::OkStatus();
}

void Depot::Start(StoreRequest request, StoreCallback done) {
  const absl::StatusOr<std::shared_ptr<Attachment>> caller =
      Find(request.transfer.attachment, &request);
  if (!caller.ok()) return done(caller.status());
  auto store = std::make_shared<Store>(*caller, std::move(request), options_.transfer.codec, cache_,
                                       counters_, std::move(done));
  if (draining_) return store->Shed();
  const absl::Status status = store->Accept();
  if (absl::IsResourceExhausted(status)) return store->Shed();
  if (!status.ok()) return store->Abort(status);
  (*caller)->memory.device->executor().Post(std::move(store));
}

void Depot::Configure(const Options& options, const std::map<std::string, TenantLimits>& tenants) {
  fetch_timeout_ = options.fetch_timeout;
  {
    const absl::MutexLock lock(&mutex_);
    leases().SetLifetime(options.lease_time);
  }
  cache::MaxAges ages{options.max_age.value_or(absl::InfiniteDuration())};
  Quotas::Table quotas;
  for (const auto& [name, limits] : tenants) {
    if (limits.max_age) ages.by_tenant[name] = *limits.max_age;
    if (limits.quota_bytes) quotas[{name, Quotas::Tier::kHostPool}] = *limits.quota_bytes;
    if (limits.disk_quota_bytes) quotas[{name, Quotas::Tier::kDisk}] = *limits.disk_quota_bytes;
  }
  cache_.SetMaxAges(std::move(ages));
  quotas_.Configure(std::move(quotas));
}

absl::Status Depot::SetQuota(const Quotas::Name& name, std::optional<uint64_t> bytes) {
  {
    const absl::MutexLock lock(&mutex_);
    ExpireLeases();
  }
  return quotas_.Set(name, bytes);
}

absl::Status Depot::Flush(const Progress& progress, absl::Time deadline) {
  const uint64_t next = counters_.pending_stores.added();
  KVD_RETURN_IF_ERROR(
      AwaitNone([&] { return counters_.pending_stores.CountBelow(next); }, progress));
  if (tiers_.cluster() != nullptr) FollowCluster();  // So that nothing purged is written.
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
  purger_.Close();
  {
    const absl::MutexLock lock(&mutex_);
    closed_ = true;
  }
  for (const auto& attachment : Attachments()) Detach(attachment->token).IgnoreError();
}

Depot::Report Depot::GetReport() {
  cache_.ExpireRetentions();
  const absl::MutexLock lock(&mutex_);
  const size_t live_leases = leases().size();
  std::vector<std::string> warnings = counters_.warnings.List();
  if (auto warning = gpu_survey_->warning()) warnings.push_back(*std::move(warning));
  if (auto warning = SmallPoolWarning()) warnings.push_back(*std::move(warning));
  return {.host_pool = host_pool_->GetReport(),
          .cache = cache_.GetReport(),
          .tiers = tiers_.GetReport(),
          .abandoned = tiers_.abandoned(),
          .gpus = devices_.OpenGpus(),
          .instances = registry_.instances(),
          .attachments = registry_.attachments(),
          .leases = live_leases,
          .lookup_tokens = lookup_tokens_,
          .hit_tokens = hit_tokens_,
          .totals = observer_.totals().Report(),
          .warnings = std::move(warnings)};
}

std::vector<std::shared_ptr<const Attachment>> Depot::Attachments() {
  const absl::MutexLock lock(&mutex_);
  return registry_.All();
}

absl::StatusOr<std::shared_ptr<Attachment>> Depot::Find(const Key& token,
                                                        const StoreRequest* store) {
  const absl::MutexLock lock(&mutex_);
  ExpireLeases();  // The transfer that is coming may need the room.
  KVD_ASSIGN_OR_RETURN(std::shared_ptr<Attachment> caller, registry_.Find(token));
  if (store != nullptr) {
    observer_.OnStore(registry_.InstanceOf(*caller).profile,
                      store->position > 0 ? &store->parent : nullptr, store->transfer.keys);
  }
  return caller;
}

void Depot::ExpireLeases() { leases_.Expire(cache::Clock::now()); }

cache::LeaseTable& Depot::leases() {
  ExpireLeases();
  return leases_;
}

}  // namespace kvdepot::depot
