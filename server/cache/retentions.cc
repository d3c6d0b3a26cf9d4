#include "server/cache/retentions.h"

#include <algorithm>

#include "common/limits.h"

namespace kvdepot::cache {

void Retentions::Add(const Hint& hint, Time end) {
  Retention& retention = retentions_[hint.id];
  retention.tenant = tenants_.try_emplace(hint.tenant).first;
  retention.name_space = hint.name_space;
  Holdings& holdings = retention.tenant->second;
  holdings.by_end.erase({retention.end, hint.id});
  retention.end = std::max(retention.end, end);
  holdings.by_end.emplace(retention.end, hint.id);
  next_end_ = std::min(next_end_, retention.end);

  for (const Key& key : hint.keys) {
    if (!retention.keys.insert(key).second) continue;
    ++holdings.keys;
    ++keys_;
    if (++counts_[{hint.name_space, key}] == 1) on_change_(hint.name_space, key, true);
  }
  DropWhileOverLimit();
}

void Retentions::DropWhileOverLimit() {
  while (keys_ > limits::kRetainedKeys || retentions_.size() > limits::kRetentions) {
    const auto most = std::ranges::max_element(tenants_, {}, [this](const auto& tenant) {
      return keys_ > limits::kRetainedKeys ? tenant.second.keys : tenant.second.by_end.size();
    });
    Remove(most->second.by_end.begin()->second);
    ++dropped_;
  }
}

void Retentions::Remove(const Key& id) {
  const auto removed = retentions_.extract(id);
  if (removed.empty()) return;
  const Retention& retention = removed.mapped();
  for (const Key& key : retention.keys) {
    const auto count = counts_.find({retention.name_space, key});
    if (--count->second > 0) continue;
    counts_.erase(count);
    on_change_(retention.name_space, key, false);
  }
  keys_ -= retention.keys.size();
  Holdings& holdings = retention.tenant->second;
  holdings.keys -= retention.keys.size();
  holdings.by_end.erase({retention.end, removed.key()});
  if (holdings.by_end.empty()) tenants_.erase(retention.tenant);
}

bool Retentions::Expire(Time now) {
  constexpr size_t kKeysAtOnce = 4096;
  const auto first_end = [](const auto& tenant) { return tenant.second.by_end.begin()->first; };
  for (const size_t before = keys_; !tenants_.empty() && next_end_ <= now;) {
    if (before - keys_ >= kKeysAtOnce) return true;
    const auto [end, id] =
        *std::ranges::min_element(tenants_, {}, first_end)->second.by_end.begin();
    next_end_ = end;
    if (end <= now) Remove(id);
  }
  return false;
}

}  // namespace kvdepot::cache
