#include "server/depot/ledger.h"

#include <spdlog/spdlog.h>

#include "common/hash.h"
#include "common/status.h"
#include "common/text.h"
#include "server/cache/sweep.h"

namespace kvdepot::depot {
namespace {

constexpr size_t kMostAccounts = 4 * limits::kAttachments;

Key IdOf(const std::string& tenant, const Namespace& name_space) {
  Hasher hasher;
  hasher.Add("kvdepot namespace 1").Add(tenant);
  hasher.Add(name_space.model).Add(name_space.revision).Add(name_space.ranks);
  hasher.Add(name_space.attributes.size());
  for (const auto& [name, value] : name_space.attributes) hasher.Add(name).Add(value);
  return hasher.Finish();
}

}  // namespace

std::shared_ptr<Account> Ledger::Open(const std::string& tenant, const Namespace& name_space,
                                      const std::string& display_name) {
  const Key id = IdOf(tenant, name_space);
  std::shared_ptr<Account> account;
  std::optional<Key> closed;
  {
    const absl::MutexLock lock(&mutex_);
    std::shared_ptr<Account>& entry = accounts_[id];
    if (!entry) entry = std::make_shared<Account>(id, tenant, name_space, display_name);
    account = entry;
    if (accounts_.size() > kMostAccounts) CloseEmptyAccounts();
    if (accounts_.size() > kMostAccounts) closed = CloseIdlestAccount();
  }
  if (closed) {
    const cache::Sweep purge(
        cache_, [&](const cache::Space& space) { return space.name_space == closed; },
        cache::Sweep::Action::kPurge);
  }
  directory_.Add(*account);
  tiers_.Follow(account);
  return account;
}

std::vector<Ledger::Entry> Ledger::List() {
  const absl::MutexLock lock(&mutex_);
  std::map<Key, cache::Cache::Usage> usages = CloseEmptyAccounts();
  std::vector<Entry> entries;
  entries.reserve(accounts_.size());
  for (const auto& [id, account] : accounts_) {
    entries.push_back({account, usages[id]});
  }
  return entries;
}

std::map<Key, Ledger::InTiers> Ledger::ListTiers() const {
  std::map<Key, InTiers> listed;
  if (LowerTier* const disk = tiers_.disk()) {
    for (const auto& [scope, amount] : disk->tier().Holdings()) {
      listed[scope.name_space] = {{.tenant_id = scope.tenant}, amount.bytes};
    }
  }
  std::map<Key, std::string> tenants;
  for (const auto& [id, names] : directory_.entries()) {
    tenants[names.tenant_id] = names.tenant;
    const bool in_cluster = directory_.IsInCluster(id, names);
    if (in_cluster || listed.contains(id)) listed[id] = {names, listed[id].disk_bytes, in_cluster};
  }
  for (auto& [id, entry] : listed) entry.names.tenant = tenants[entry.names.tenant_id];
  return listed;
}

void Ledger::ShareNames() {
  if (tiers_.cluster() == nullptr) return;
  std::vector<std::shared_ptr<Account>> accounts;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [id, account] : accounts_) accounts.push_back(account);
  }
  directory_.Share(accounts);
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
