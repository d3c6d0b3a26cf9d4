#include "server/depot/ledger.h"

#include <spdlog/spdlog.h>

#include "common/hash.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::depot {
namespace {

using Action = cache::Sweep::Action;

constexpr size_t kMostAccounts = 4 * limits::kAttachments;

Key IdOf(const std::string& tenant, const Namespace& name_space) {
  Hasher hasher;
  hasher.Add("kvdepot namespace 1").Add(tenant);
  hasher.Add(name_space.model).Add(name_space.revision).Add(name_space.ranks);
  hasher.Add(name_space.attributes.size());
  for (const auto& [name, value] : name_space.attributes) hasher.Add(name).Add(value);
  return hasher.Finish();
}

bool IsNeverHit(const Account& account, uint64_t pool_bytes) {
  constexpr uint64_t kManyStores = 100;
  constexpr auto kLongTime = std::chrono::minutes(10);
  return account.hit_tokens == 0 && account.loaded_bytes == 0 && account.stores > 1 &&
         (account.stores >= kManyStores || account.stored_bytes >= pool_bytes ||
          account.last_store.load() - account.first_store.load() >= kLongTime);
}

}  // namespace

std::shared_ptr<Account> Ledger::Open(const std::string& tenant, const Namespace& name_space) {
  const Key id = IdOf(tenant, name_space);
  std::shared_ptr<Account> account;
  std::optional<Key> closed;
  {
    const absl::MutexLock lock(&mutex_);
    std::shared_ptr<Account>& entry = accounts_[id];
    if (!entry) entry = std::make_shared<Account>(id, tenant, name_space);
    account = entry;
    if (accounts_.size() > kMostAccounts) CloseEmptyAccounts();
    if (accounts_.size() > kMostAccounts) closed = CloseIdlestAccount();
  }
  if (closed) Sweep({.namespaces = {{{*closed, ""}}}}, Action::kPurge, nullptr);
  tiers_.Follow(account);
  return account;
}

std::vector<Ledger::Entry> Ledger::List() {
  const absl::MutexLock lock(&mutex_);
  std::map<Key, cache::Cache::Usage> usages = CloseEmptyAccounts();
  std::vector<Entry> entries;
  entries.reserve(accounts_.size());
  for (const auto& [id, account] : accounts_) {
    entries.push_back({account, usages[id], IsNeverHit(*account, pool_bytes_)});
  }
  return entries;
}

absl::Status Ledger::Purge(const Selection& selection, const Progress& progress) {
  // The tiers go first, or a lookup could bring their objects back into the host pool.
  absl::Status status = tiers_.Purge(selection);
  Sweep(selection, Action::kPurge, progress);
  return status;
}

absl::Status Ledger::Pin(const Selection& selection, const Progress& progress) {
  const absl::MutexLock lock(&pin_mutex_);
  KVD_RETURN_IF_ERROR(CheckPinsFit(selection, pool_bytes_));
  Sweep(selection, Action::kHold, progress);
  return absl::OkStatus();
}

absl::Status Ledger::SetPoolBytes(uint64_t bytes) {
  const absl::MutexLock lock(&pin_mutex_);
  const Selection nothing{.namespaces = std::map<Key, std::string>()};
  if (bytes < pool_bytes_) KVD_RETURN_IF_ERROR(CheckPinsFit(nothing, bytes));
  pool_bytes_ = bytes;
  return absl::OkStatus();
}

absl::Status Ledger::CheckPinsFit(const Selection& selection, uint64_t pool_bytes) {
  uint64_t pinned = 0;
  for (const Entry& entry : List()) {
    const bool selected = selection.Covers(entry.account->tenant, entry.account->id);
    pinned += selected ? entry.usage.bytes : entry.usage.held_bytes;
  }
  if (pinned > pool_bytes - pool_bytes / 10) {
    return absl::FailedPreconditionError(
        fmt::format("{} would be pinned in a host pool of {}, and new stores need a tenth of it; "
                    "unpin something, or purge the namespace and store only what is to stay",
                    FormatBytes(pinned), FormatBytes(pool_bytes)));
  }
  return absl::OkStatus();
}

absl::Status Ledger::Unpin(const Selection& selection, const Progress& progress) {
  Sweep(selection, Action::kRelease, progress);
  cache_.Trim();
  return absl::OkStatus();
}

void Ledger::Sweep(const Selection& selection, Action action, const Progress& progress) {
  cache::Sweep sweep(
      cache_,
      [&](const cache::Space& space) { return selection.Covers(space.tenant, space.name_space); },
      action);
  while (progress && !sweep.done()) {
    sweep.Step();
    progress({sweep.swept_objects(), sweep.swept_bytes(), sweep.total_objects()});
  }
}

std::map<Key, cache::Cache::Usage> Ledger::CloseEmptyAccounts() {
  // An account that is idle before we count cannot gain objects after it.
  std::vector<Key> idle;
  for (const auto& [id, account] : accounts_) {
    if (account.use_count() == 1) idle.push_back(id);
  }
  std::map<Key, cache::Cache::Usage> usages = cache_.UsageByNamespace();
  for (const Key& id : idle) {
    if (!usages.contains(id)) accounts_.erase(id);
  }
  return usages;
}

std::optional<Key> Ledger::CloseIdlestAccount() {
  std::map<Key, cache::Cache::Usage> usages = cache_.UsageByNamespace();
  const auto idlest = std::ranges::min_element(accounts_, {}, [&](const auto& entry) {
    return std::tuple(entry.second.use_count() > 1, usages[entry.first].held_bytes > 0,
                      entry.second->last_use.load());
  });
  if (idlest->second.use_count() > 1) return std::nullopt;
  spdlog::warn("there are more than {} namespaces, so an idle one of {} leaves the host pool",
               kMostAccounts, Quote(idlest->second->name_space.model));
  return accounts_.extract(idlest).key();
}

}  // namespace kvdepot::depot
