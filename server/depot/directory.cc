#include "server/depot/directory.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/limits.h"
#include "common/status.h"
#include "server/depot/ids.h"

namespace kvdepot::depot {
namespace {

constexpr const char* kDirectoryNote = "namespaces";
constexpr size_t kMostDirectoryEntries = 8 * limits::kAttachments;
constexpr size_t kMostSharedBytes = kMiB;

uint64_t MicrosecondsAgo(absl::Duration ago) { return absl::ToUnixMicros(absl::Now() - ago); }

Directory::Entry EntryOf(const Account& account) {
  return {account.tenant, account.name_space.model, account.name_space.revision,
          account.display_name, MicrosecondsAgo({})};
}

}  // namespace

absl::Status Directory::Load() {
  const absl::MutexLock lock(&mutex_);
  const auto merge = [this](const nlohmann::json& note) {
    mutex_.AssertHeld();
    Merge(note);
  };
  return notes_.Read(kDirectoryNote, merge).status();
}

void Directory::Add(const Account& account) {
  const absl::MutexLock saving(&save_mutex_);
  absl::ReleasableMutexLock lock(&mutex_);
  const auto known = entries_.find(account.id);
  const bool is_new = known == entries_.end() || known->second.display_name != account.display_name;
  Put(account.id, EntryOf(account));
  if (!is_new || !notes_.has_folder()) return;
  nlohmann::json note = Encode(/*for_cluster=*/false);
  lock.Release();
  if (const absl::Status saved = notes_.Write(kDirectoryNote, std::move(note)); !saved.ok()) {
    spdlog::warn("the name of a new namespace: {}", MessageOf(saved));
  }
}

void Directory::Share(std::span<const std::shared_ptr<Account>> accounts) {
  LowerTier* const cluster = tiers_.cluster();
  if (cluster == nullptr || !cluster->generations().up()) return;
  const absl::Time deadline = absl::Now() + absl::Seconds(2);
  const auto copies = cluster->tier().ReadNote(kDirectoryNote, deadline);
  if (!copies.ok()) return;
  const std::string theirs = copies->empty() ? "" : copies->front();

  absl::ReleasableMutexLock lock(&mutex_);
  for (const std::shared_ptr<Account>& account : accounts) {
    if (!account->has_moved_bytes.exchange(false)) continue;
    Entry entry = entries_.contains(account->id) ? entries_[account->id] : EntryOf(*account);
    const bool is_recent = entry.in_cluster > MicrosecondsAgo(cluster_expiry_ / 8);
    if (is_recent && IsInCluster(account->id, entry)) continue;
    entry.in_cluster = purges_.NextSerial();
    Put(account->id, std::move(entry));
    shared_text_ = "changed";
  }
  if (theirs == shared_text_) return;
  ParseNote(theirs, [this](const nlohmann::json& note) {
    mutex_.AssertHeld();
    Merge(note);
  });
  const nlohmann::json note = Encode(/*for_cluster=*/true);
  const std::string ours = shared_text_ = note["namespaces"].empty() ? theirs : TextOfNote(note);
  lock.Release();
  if (ours != theirs) cluster->tier().WriteNote(kDirectoryNote, ours, deadline).IgnoreError();
}

Directory::Entries Directory::entries() const {
  const absl::MutexLock lock(&mutex_);
  return entries_;
}

bool Directory::IsInCluster(const Key& id, const Entry& entry) const {
  return tiers_.cluster() != nullptr &&
         entry.in_cluster > std::max(purges_.LatestOf(entry.SubjectAs(id)),
                                     MicrosecondsAgo(cluster_expiry_ * 9 / 8));
}

void Directory::Merge(const nlohmann::json& note) {
  for (const auto& [id, fields] : note.at("namespaces").items()) {
    Put(KeyInNote(id), {fields.at("tenant"), fields.at("model"), fields.at("revision"),
                        fields.at("name"), fields.at("attached"), fields.at("in_cluster")});
  }
}

void Directory::Put(const Key& id, Entry entry) {
  const auto [at, is_new] = entries_.try_emplace(id);
  const uint64_t in_cluster = std::max(entry.in_cluster, at->second.in_cluster);
  if (is_new || entry.attached > at->second.attached) {
    entry.tenant_id = TenantId(entry.tenant);
    entry.model_ids = ModelIds(entry.model, entry.display_name);
    at->second = std::move(entry);
  }
  at->second.in_cluster = in_cluster;
  if (entries_.size() <= kMostDirectoryEntries) return;
  entries_.erase(std::ranges::min_element(entries_, {}, [](const Entries::value_type& each) {
    return std::max(each.second.attached, each.second.in_cluster);
  }));
}

nlohmann::json Directory::Encode(bool for_cluster) const {
  std::vector<const Entries::value_type*> newest_first;
  for (const Entries::value_type& each : entries_) {
    if (!for_cluster || each.second.in_cluster > 0) newest_first.push_back(&each);
  }
  std::ranges::stable_sort(newest_first, std::greater(),
                           [](const auto* each) { return each->second.in_cluster; });
  nlohmann::json all = nlohmann::json::object();
  size_t bytes = 0;
  for (const Entries::value_type* each : newest_first) {
    const auto& [id, entry] = *each;
    nlohmann::json fields = {{"tenant", entry.tenant},     {"model", entry.model},
                             {"revision", entry.revision}, {"name", entry.display_name},
                             {"attached", entry.attached}, {"in_cluster", entry.in_cluster}};
    if (for_cluster) bytes += TextOfNote(fields).size();
    if (bytes > kMostSharedBytes) break;
    all[HexOf(id)] = std::move(fields);
  }
  return {{"namespaces", all}};
}

}  // namespace kvdepot::depot
