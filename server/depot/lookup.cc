// The depot's lookups, and the hints that prepare for them.

#include <absl/hash/hash.h>
#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include "common/hash.h"
#include "common/status.h"
#include "common/text.h"
#include "server/depot/depot.h"
#include "server/depot/insight/miss_causes.h"

namespace kvdepot::depot {

using enum LookupRequest::Ranks;

void Depot::Lookup(LookupRequest request, LookupCallback done) {
  Fetch::Request fetch =
      tiers_.empty() ? Fetch::Request() : FetchFor(request.attachment, request.ranks);
  // A shorter hit is of more use than an answer that comes too late.
  const absl::Duration time =
      std::min(absl::FromChrono(fetch_timeout_.load()), request.patience * 0.8);
  const absl::Time arrival = absl::Now();
  fetch.deadline = arrival + time;
  fetch.prefill_tokens_per_second = request.prefill_tokens_per_second / request.prefills;
  fetch.salt = request.salt;
  fetch.is_cancelled = [this, cancelled = request.cancelled] {
    return closed_ || draining_ || (cancelled && *cancelled);
  };
  if (!fetch.spaces.empty()) fetch.keys = request.keys;

  auto answer = [this, request = std::move(request), start = cache::Clock::now(), arrival,
                 done = std::move(done)](const Fetch* fetched) {
    // Nobody would hear of the lease, and so nobody would release it.
    if (request.cancelled && *request.cancelled) {
      return done(absl::CancelledError("the call was cancelled"));
    }
    absl::StatusOr<LookupResult> result = LookupInHostPool(request, fetched, arrival);
    // A client sends an empty lookup to see whether the daemon is alive.
    if (result.ok() && !request.keys.empty()) counters_.lookups.ObserveSince(start);
    done(std::move(result));
  };
  if (fetch.keys.empty()) return answer(nullptr);
  tiers_.StartFetch(std::move(fetch),
                    [answer = std::move(answer)](const Fetch& fetched) { answer(&fetched); });
}

Fetch::Request Depot::FetchFor(const Key& attachment, LookupRequest::Ranks asked) {
  const absl::MutexLock lock(&mutex_);
  ExpireLeases();  // The fetch may need the room.
  const absl::StatusOr<std::shared_ptr<Attachment>> caller = registry_.Find(attachment);
  if (!caller.ok() || draining_) return {};
  const Instance& instance = registry_.InstanceOf(**caller);
  if (!instance.RanksFor(**caller, asked).is_complete()) return {};
  return {.spaces = asked == kOwn ? (*caller)->spaces : instance.profile->spaces,
          .chunk_tokens = instance.chunk_tokens};
}

absl::StatusOr<LookupResult> Depot::LookupInHostPool(const LookupRequest& request,
                                                     const Fetch* fetch, absl::Time start) {
  const absl::MutexLock lock(&mutex_);
  KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Attachment> caller,
                       registry_.Find(request.attachment));
  Instance& instance = registry_.InstanceOf(*caller);
  const AskedRanks ranks = instance.RanksFor(*caller, request.ranks);
  cache::Cache::Context context{.session = request.session,
                                .wants_lengths = request.ranks == kOwn || !ranks.remote.empty()};
  if (fetch != nullptr) context.host_hit = fetch->host_hit();

  std::shared_ptr<OwnLookups::Request> own;
  if (request.ranks == kOwn) {
    const std::optional<uint32_t> rank = caller->holder.rank;
    if (!rank) return InvalidArgument("a scheduler has no KV of its own; ask about all ranks");
    own = instance.own_lookups.Add(request, *rank, std::ranges::count(instance.is_local, true));
    context.kinds = &own->kinds;
    context.is_repeat = own->is_repeat();
  }
  KVD_ASSIGN_OR_RETURN(LookupResult result, Lease(*caller, ranks, request.keys, context));
  spdlog::debug("worker {} hit {} of {} chunks", caller->holder.attachment, result.hit_chunks,
                request.keys.size());
  if (context.is_repeat) return result;

  result.hits =
      fetch != nullptr ? fetch->CountHit(result.hit_chunks) : ByHitTier{result.hit_chunks};
  // A lookup without keys or an id only asks whether the daemon is alive.
  if (!request.keys.empty() || !request.request_id.empty())
    Observe(*caller, request, ranks, fetch, result, start);
  return result;
}

void Depot::Observe(const Attachment& caller, const LookupRequest& request, const AskedRanks& ranks,
                    const Fetch* fetch, const LookupResult& result, absl::Time start) {
  const std::shared_ptr<const Profile>& profile = registry_.InstanceOf(caller).profile;
  const uint64_t chunk_tokens = profile->chunk_tokens;
  const uint64_t asked_tokens = request.second_try ? 0 : request.keys.size() * chunk_tokens;
  lookup_tokens_ += asked_tokens;
  hit_tokens_ += result.hit_chunks * chunk_tokens;
  caller.account->CountLookup(asked_tokens, result.hit_chunks * chunk_tokens);

  const auto chunks = static_cast<uint32_t>(request.keys.size());
  auto lookup = std::make_shared<LookupRecord>();
  lookup->request_id = request.request_id;
  lookup->profile = profile;
  lookup->time = start;
  lookup->duration = absl::Now() - start;
  lookup->first_chunk = request.first_chunk;
  lookup->chunks = chunks;
  lookup->last_key = chunks > 0 ? request.keys.back() : request.parent;
  lookup->hits = result.hits;
  lookup->second_try = request.second_try;
  if (request.prefill_tokens_per_second > 0) {
    lookup->prefill_seconds = static_cast<double>(result.hit_chunks) * profile->chunk_tokens /
                              std::max(request.prefill_tokens_per_second, 1.0);
  }
  if (!request.second_try && result.hit_chunks < chunks) {
    if (!ranks.is_complete() || draining_) {
      const MissReason reason = draining_ ? MissReason::kDrained : MissReason::kRankAbsent;
      lookup->misses = {{reason, chunks - result.hit_chunks}};
    } else {
      lookup->misses =
          ExplainMisses({cache_, purge_log_, *profile, caller.account->SubjectWith(request.salt),
                         request.keys, result.hit_chunks, result.shared_chunks, fetch});
    }
  }

  uint64_t prompt_id = request.prompt_id;
  if (prompt_id == 0 && chunks > 0) prompt_id = absl::HashOf(request.keys.front());
  const Observer::Record record =
      observer_.OnLookup(std::move(lookup), request.keys, request.first_chunk == 0 ? prompt_id : 0);
  for (const Miss& miss : record->misses) {
    caller.account->missed_tokens.at(static_cast<size_t>(miss.reason)) +=
        uint64_t{miss.chunks} * profile->chunk_tokens;
  }
  if (request.first_chunk > 0) caller.account->engine_has_hit = true;
  if (result.lease == 0) return;

  // A hit saves nothing until it is loaded, and an engine may look one request up several times.
  std::atomic<uint64_t>& saved = observer_.totals().SavedMicrosecondsOf(*profile);
  leases_.SetOnLoaded(result.lease, [record, &saved](const absl::Status& status) {
    if (int earlier = LookupRecord::kNotLoaded; !status.ok()) {
      record->load_result = status.raw_code();
    } else if (record->load_result.compare_exchange_strong(earlier, 0)) {
      saved += static_cast<uint64_t>(record->prefill_seconds * 1e6);
    }
  });
}

absl::StatusOr<LookupResult> Depot::Lease(const Attachment& caller, const AskedRanks& ranks,
                                          std::span<const Key> keys,
                                          const cache::Cache::Context& context) {
  LookupResult result{.absent_ranks = ranks.absent, .remote_ranks = ranks.remote};
  if (!ranks.is_complete() || draining_) return result;

  std::vector<std::span<const cache::Space>> spaces;
  spaces.reserve(ranks.attached.size());
  for (const auto& [rank, attachment] : ranks.attached) spaces.emplace_back(attachment->spaces);
  cache::Cache::Hit hit = cache_.Lookup(spaces, keys, context);
  result.shared_chunks = hit.shared_chunks;
  if (hit.chunks == 0) return result;

  std::map<uint32_t, cache::Pins> shares;
  for (const auto& [rank, attachment] : ranks.attached) {
    shares.emplace(rank, std::move(hit.ranks[shares.size()]));
  }
  const auto warn = [this](const std::string& tenant) {
    counters_.warnings.Raise(fmt::format(
        "tenant {} holds so many leases that it loses hits; its workers must load or release each",
        Quote(tenant)));
  };
  const std::string& tenant = caller.identity.tenant;
  const absl::StatusOr<uint64_t> lease =
      leases().Grant(tenant, caller.holder, std::move(shares), cache::Clock::now(), warn);
  if (!lease.ok()) warn(tenant);
  KVD_ASSIGN_OR_RETURN(result.lease, lease);
  result.hit_chunks = hit.chunks;
  result.lengths = std::move(hit.lengths);
  result.lease_time = leases_.lifetime();
  return result;
}

absl::Status Depot::Release(const Key& attachment, uint64_t lease, bool this_rank_only) {
  const absl::MutexLock lock(&mutex_);
  KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Attachment> caller, registry_.Find(attachment));
  return this_rank_only ? leases().ReleaseShare(caller->holder, lease)
                        : leases().Release(caller->holder, lease);
}

void Depot::Hint(HintRequest request, HintCallback done) {
  const absl::StatusOr<std::shared_ptr<Attachment>> caller = Find(request.attachment);
  if (!caller.ok()) return done(caller.status());
  const Account& account = *(*caller)->account;
  const Key id = Hasher().Add(account.id).Add(request.name).Finish();
  Fetch::Request fetch = FetchFor(request.attachment, kLocal);
  switch (request.action) {
    case HintRequest::Action::kRetain:
      cache_.Retain({account.tenant, account.id, id, request.keys}, request.time);
      break;
    case HintRequest::Action::kRelease:
      cache_.EndRetention(id);
      break;
    case HintRequest::Action::kPrefetch:
      if (fetch.spaces.empty()) {
        return done(absl::UnavailableError(
            "nothing is prefetched while a rank is not attached, or the daemon is drained"));
      }
      if (tiers_.empty() || request.keys.empty()) break;
      fetch.keys = std::move(request.keys);
      // Later than any lookup's, so that those go first.
      fetch.deadline = absl::Now() + absl::Milliseconds(limits::kPrefetchMs);
      fetch.is_hint = true;
      fetch.salt = request.salt;
      fetch.is_cancelled = [this] { return closed_ || draining_; };
      return tiers_.StartFetch(std::move(fetch), [done = std::move(done)](const Fetch& fetched) {
        done(fetched.CachedChunks());
      });
  }
  done(cache_.CachedChunks(fetch.spaces, request.keys));
}

}  // namespace kvdepot::depot
