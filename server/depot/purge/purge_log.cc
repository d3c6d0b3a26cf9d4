#include "server/depot/purge/purge_log.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/hash.h"
#include "server/depot/notes.h"

namespace kvdepot::depot {

nlohmann::json PurgeLog::Encode(const Entries& entries) {
  nlohmann::json list = nlohmann::json::array();
  for (const auto& [target, entry] : entries) {
    list.push_back(
        {target.kind, HexOf(target.tenant), HexOf(target.id), entry.purged, entry.erased});
  }
  return list;
}

PurgeLog::Entries PurgeLog::Decode(const nlohmann::json& list) {
  Entries entries;
  for (const nlohmann::json& item : list) {
    const auto kind = item.at(0).get<PurgeTarget::Kind>();
    entries[{kind, KeyInNote(item.at(1)), KeyInNote(item.at(2))}] = {item.at(3), item.at(4)};
  }
  return entries;
}

bool PurgeLog::IsReplaced(const PurgeTarget& target, const Entry& entry) const {
  return std::ranges::any_of(std::array{Key{}, target.tenant}, [&](const Key& tenant) {
    mutex_.AssertReaderHeld();
    const auto wider = entries_.find({PurgeTarget::kAll, tenant});
    return wider != entries_.end() && wider->first != target &&
           wider->second.purged > entry.purged && wider->second.erased >= entry.erased;
  });
}

PurgeLog::Entries PurgeLog::NewsIn(const Entries& entries) const {
  Entries news;
  const absl::ReaderMutexLock lock(&mutex_);
  for (const auto& [target, entry] : entries) {
    const auto found = entries_.find(target);
    const Entry known = found == entries_.end() ? Entry() : found->second;
    if (IsReplaced(target, entry)) continue;
    if (entry.purged <= known.purged && entry.erased <= known.erased) continue;
    news[target] = {entry.purged, entry.erased > known.erased ? entry.erased : 0};
  }
  return news;
}

void PurgeLog::Add(const Entries& entries, absl::FunctionRef<uint32_t()> new_epoch) {
  if (entries.empty()) return;
  const absl::MutexLock lock(&mutex_);
  const uint32_t epoch = new_epoch();
  for (const auto& [target, entry] : entries) {
    Entry& own = entries_[target];
    own = {std::max(own.purged, entry.purged), std::max(own.erased, entry.erased), epoch};
    last_serial_ = std::max(last_serial_, entry.purged);
  }
  ++version_;
  if (entries.begin()->first.kind != PurgeTarget::kAll) return;
  for (auto next = entries_.begin(); next != entries_.end();) {
    next = IsReplaced(next->first, next->second) ? entries_.erase(next) : std::next(next);
  }
}

PurgeLog::Rekeying PurgeLog::RekeyingOf(const PurgeSubject& subject) const {
  Rekeying rekeying;
  std::vector<uint64_t> serials;
  const absl::ReaderMutexLock lock(&mutex_);
  subject.ForEachTarget([&](const PurgeTarget& target) {
    mutex_.AssertReaderHeld();
    const auto found = target.has_token() ? entries_.end() : entries_.find(target);
    if (found == entries_.end()) return;
    serials.push_back(found->second.purged);
    rekeying.since_epoch = std::max(rekeying.since_epoch, found->second.epoch);
  });
  if (serials.empty()) return rekeying;
  std::ranges::sort(serials);
  thread_local Hasher hasher;
  for (const uint64_t serial : serials) hasher.Add(serial);
  rekeying.mask = hasher.Finish();
  return rekeying;
}

uint64_t PurgeLog::LatestOf(const PurgeSubject& subject) const {
  uint64_t latest = 0;
  const absl::ReaderMutexLock lock(&mutex_);
  subject.ForEachTarget([&](const PurgeTarget& target) {
    mutex_.AssertReaderHeld();
    const auto found = entries_.find(target);
    if (found != entries_.end()) latest = std::max(latest, found->second.purged);
  });
  return latest;
}

uint64_t PurgeLog::NextSerial() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return std::max<uint64_t>(absl::ToUnixMicros(absl::Now()), last_serial_ + 1);
}

PurgeLog::Entries PurgeLog::entries() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return entries_;
}

uint64_t PurgeLog::version() const {
  const absl::ReaderMutexLock lock(&mutex_);
  return version_;
}

}  // namespace kvdepot::depot
