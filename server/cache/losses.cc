#include "server/cache/losses.h"

#include <absl/hash/hash.h>

#include <algorithm>
#include <ctime>

namespace kvdepot::cache {

std::pair<size_t, uint32_t> Losses::PlaceOf(const Key& name_space, const Key& key) const {
  const uint64_t hash = absl::HashOf(name_space, key);
  return {(hash & UINT32_MAX) * buckets_.size() >> 32, hash >> 35};
}

void Losses::Add(const Key& name_space, const Key& key, Loss::Cause cause) {
  if (buckets_.empty()) return;
  const auto [bucket, fingerprint] = PlaceOf(name_space, key);
  auto& entries = buckets_[bucket].newest_first;
  const auto is_same = [same = fingerprint](Entry entry) { return entry.fingerprint == same; };
  auto* const replaced = std::find_if(entries.begin(), entries.end() - 1, is_same);
  std::move_backward(entries.begin(), replaced, replaced + 1);
  entries.front().at = static_cast<uint32_t>(std::time(nullptr));
  entries.front().fingerprint = fingerprint;
  entries.front().cause = static_cast<uint32_t>(cause);
}

std::optional<Loss> Losses::Find(const Key& name_space, const Key& key) const {
  if (buckets_.empty()) return std::nullopt;
  const auto [bucket, fingerprint] = PlaceOf(name_space, key);
  for (const Entry entry : buckets_[bucket].newest_first) {
    if (entry.at == 0 || entry.fingerprint != fingerprint) continue;
    return Loss{static_cast<Loss::Cause>(entry.cause), entry.at};
  }
  return std::nullopt;
}

}  // namespace kvdepot::cache
