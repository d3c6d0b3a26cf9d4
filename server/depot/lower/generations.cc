#include "server/depot/lower/generations.h"

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include "common/hash.h"
#include "common/status.h"

namespace kvdepot::depot {
namespace {

// A tier that is down fails sooner, by its own timeout.
constexpr absl::Duration kLongestQuestion = absl::Seconds(5);
constexpr absl::Duration kLongestPurge = absl::Seconds(30);
constexpr absl::Duration kPurgeStands = absl::Seconds(4);
// Less, since the tier repeats a refusal for a moment without trying again.
constexpr absl::Duration kLongestOutOfTouch = absl::Milliseconds(3500);

// It runs on while the machine sleeps, and nobody sets it.
absl::Duration SinceBoot() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return absl::DurationFromTimespec(now);
}

}  // namespace

std::optional<Generations::Stamp> Generations::Find(const Key& name_space, uint32_t salt) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(name_space);
  if (!up_ || found == entries_.end()) return std::nullopt;
  const Entry& entry = found->second;
  std::optional<Stamp> stamp = entry.stamp;
  if (!stamp) return stamp;
  const PurgeLog::Rekeying rekeying = log_.RekeyingOf({entry.scope, entry.model_ids, salt});
  stamp->mask = rekeying.mask;
  stamp->since_epoch = std::max(stamp->since_epoch, rekeying.since_epoch);
  stamp->oldest = cache_.OldestOf(entry.tenant);
  return stamp;
}

void Generations::MarkDown(const absl::Status& cause) {
  if (!up_.exchange(false)) return;
  spdlog::warn("the {} tier is left out until it answers: {}", tier_.GetReport().name,
               MessageOf(cause));
}

void Generations::Follow(const std::shared_ptr<const Account>& account) {
  const tiers::Scope scope{account->tenant_id, account->id};
  {
    const absl::MutexLock lock(&mutex_);
    Entry& entry = entries_[account->id];
    if (!entry.account.expired()) return;
    entry = {account,           scope, {}, {}, cache_.NewEpoch(), SinceBoot(), account->tenant,
             account->model_ids};
  }
  if (!up_) return;
  const absl::MutexLock lock(&io_mutex_);
  Learn({scope}).IgnoreError();
}

absl::Status Generations::Refresh(const absl::Status& log_read) {
  const absl::MutexLock lock(&io_mutex_);
  KVD_RETURN_IF_ERROR(Learn(OpenScopes()));
  if (!log_read.ok()) {
    MarkDown(log_read);
    return log_read;
  }
  if (!up_.exchange(true)) spdlog::info("the {} tier answers again", tier_.GetReport().name);
  return absl::OkStatus();
}

absl::StatusOr<Generations::Witness> Generations::Purge(const std::set<PurgeTarget>& targets) {
  const absl::MutexLock io_lock(&io_mutex_);
  {
    // Should the tier not tell us the new generations, the old ones must still not be used.
    const absl::MutexLock lock(&mutex_);
    for (auto& [id, entry] : entries_) {
      if (!PurgeSubject{entry.scope}.IsIn(targets)) continue;
      entry.stamp.reset();
      entry.in_touch.reset();
    }
  }
  absl::StatusOr<Witness> witness = ReadWitness();
  const absl::Status status = PurgeTier(targets);
  Learn(OpenScopes()).IgnoreError();
  KVD_RETURN_IF_ERROR(status);
  return witness;
}

absl::Status Generations::Confirm(const Witness& witness) {
  absl::SleepFor(kPurgeStands);
  KVD_ASSIGN_OR_RETURN(const Witness now, ReadWitness());
  if (now == witness) return absl::OkStatus();
  return absl::AbortedError("it lost its keys before all daemons had seen the purge");
}

absl::StatusOr<Generations::Witness> Generations::ReadWitness() {
  const tiers::Scope nobodys;  // No purge renews the token of its namespace.
  KVD_ASSIGN_OR_RETURN(const std::vector<tiers::Lineage> lineages,
                       tier_.LineagesOf({&nobodys, 1}, absl::Now() + kLongestQuestion));
  return lineages.front().tokens.back();
}

absl::Status Generations::PurgeTier(const std::set<PurgeTarget>& targets) {
  absl::Status status;
  for (const PurgeTarget& target : targets) {
    if (!target.has_token()) continue;
    tiers::Breadth breadth = tiers::Breadth::kNamespace;
    if (target.kind == PurgeTarget::kAll) {
      breadth = target.tenant == Key{} ? tiers::Breadth::kEverything : tiers::Breadth::kTenant;
    }
    // After a failure, the others still take effect in memory, but nobody waits for them.
    const absl::Time deadline = absl::Now() + (status.ok() ? kLongestPurge : absl::Seconds(1));
    status.Update(tier_.Purge(breadth, {target.tenant, target.id}, deadline));
  }
  return status;
}

absl::Status Generations::Learn(const std::vector<tiers::Scope>& scopes) {
  const absl::Duration asked = SinceBoot();
  const auto lineages = tier_.LineagesOf(scopes, absl::Now() + kLongestQuestion);
  const absl::Duration answered = SinceBoot();
  if (!lineages.ok()) MarkDown(lineages.status());

  const absl::MutexLock lock(&mutex_);
  for (size_t i = 0; i < scopes.size(); ++i) {
    const auto found = entries_.find(scopes[i].name_space);
    if (found == entries_.end()) continue;
    Entry& entry = found->second;
    const bool in_touch = entry.in_touch && answered - *entry.in_touch <= kLongestOutOfTouch;
    if (!lineages.ok()) {
      if (in_touch && tiers::IsConnectionRefused(lineages.status())) entry.in_touch = asked;
      continue;
    }
    const tiers::Lineage& lineage = (*lineages)[i];
    const bool is_same = entry.stamp && entry.stamp->generation == lineage.generation;
    if (!is_same && !(in_touch && lineage.FollowsLossOf(entry.lineage))) {
      entry.since_epoch = cache_.NewEpoch();
    }
    entry.stamp = {scopes[i], lineage.generation, entry.since_epoch};
    entry.lineage = lineage;
    entry.in_touch = asked;
  }
  return lineages.status();
}

std::vector<tiers::Scope> Generations::OpenScopes() {
  const absl::MutexLock lock(&mutex_);
  std::erase_if(entries_, [](const auto& entry) { return entry.second.account.expired(); });
  std::vector<tiers::Scope> scopes;
  scopes.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) scopes.push_back(entry.scope);
  return scopes;
}

}  // namespace kvdepot::depot
