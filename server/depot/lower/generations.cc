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

Key TenantId(const std::string& tenant) {
  return Hasher().Add("kvdepot tenant 1").Add(tenant).Finish();
}

}  // namespace

std::optional<Generations::Stamp> Generations::Find(const Key& name_space) const {
  const absl::MutexLock lock(&mutex_);
  const auto found = entries_.find(name_space);
  return !up_ || found == entries_.end() ? std::nullopt : found->second.stamp;
}

void Generations::MarkDown(const absl::Status& cause) {
  if (!up_.exchange(false)) return;
  spdlog::warn("the {} tier is left out until it answers: {}", tier_.GetReport().name,
               MessageOf(cause));
}

void Generations::Follow(const std::shared_ptr<const Account>& account) {
  const tiers::Scope scope{TenantId(account->tenant), account->id};
  {
    const absl::MutexLock lock(&mutex_);
    Entry& entry = entries_[account->id];
    if (!entry.account.expired()) return;
    entry = {account, scope};
  }
  if (!up_) return;
  const absl::MutexLock lock(&io_mutex_);
  Learn({scope}).IgnoreError();
}

absl::Status Generations::Refresh() {
  const absl::MutexLock lock(&io_mutex_);
  KVD_RETURN_IF_ERROR(Learn(OpenScopes()));
  if (!up_.exchange(true)) spdlog::info("the {} tier answers again", tier_.GetReport().name);
  return absl::OkStatus();
}

absl::Status Generations::Purge(const Selection& selection) {
  const absl::MutexLock io_lock(&io_mutex_);
  {
    // Should the tier not tell us the new generations, the old ones must still not be used.
    const absl::MutexLock lock(&mutex_);
    for (auto& [id, entry] : entries_) {
      const std::shared_ptr<const Account> account = entry.account.lock();
      if (account && selection.Covers(account->tenant, id)) entry.stamp.reset();
    }
  }
  absl::Status status = PurgeTier(selection);
  Learn(OpenScopes()).IgnoreError();
  return status;
}

absl::Status Generations::PurgeTier(const Selection& selection) {
  const absl::Time deadline = absl::Now() + kLongestPurge;
  if (!selection.namespaces) {
    return selection.tenant
               ? tier_.Purge(tiers::Breadth::kTenant, {TenantId(*selection.tenant)}, deadline)
               : tier_.Purge(tiers::Breadth::kEverything, {}, deadline);
  }
  for (const auto& [id, tenant] : *selection.namespaces) {
    KVD_RETURN_IF_ERROR(tier_.Purge(tiers::Breadth::kNamespace, {TenantId(tenant), id}, deadline));
  }
  return absl::OkStatus();
}

absl::Status Generations::Learn(const std::vector<tiers::Scope>& scopes) {
  const auto generations = tier_.GenerationsOf(scopes, absl::Now() + kLongestQuestion);
  if (!generations.ok()) {
    MarkDown(generations.status());
    return generations.status();
  }
  const absl::MutexLock lock(&mutex_);
  for (size_t i = 0; i < scopes.size(); ++i) {
    const auto entry = entries_.find(scopes[i].name_space);
    if (entry == entries_.end()) continue;
    std::optional<Stamp>& stamp = entry->second.stamp;
    if (stamp && stamp->generation == (*generations)[i]) continue;
    stamp = {scopes[i], (*generations)[i], cache_.NewEpoch()};
  }
  return absl::OkStatus();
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
