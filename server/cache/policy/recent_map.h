#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <utility>

namespace kvdepot::cache {

// A map of bounded size, which holds at least the last kGeneration keys that were put into it. It
// forgets a whole generation at a time, so that an entry needs no links. Not thread-safe.
template <typename Value>
class RecentMap {
 public:
  static constexpr size_t kGeneration = 65536 * 7 / 8 - 1;  // Just fills a table.

  // Null if there is none. Valid until the next Put.
  Value* Find(uint64_t key) {
    if (const auto found = young_.find(key); found != young_.end()) return &found->second;
    const auto found = old_.find(key);
    return found == old_.end() ? nullptr : &found->second;
  }

  void Put(uint64_t key, const Value& value) {
    old_.erase(key);
    young_.insert_or_assign(key, value);
    if (young_.size() >= kGeneration) old_ = std::exchange(young_, {});
  }

 private:
  absl::flat_hash_map<uint64_t, Value> young_;
  absl::flat_hash_map<uint64_t, Value> old_;
};

}  // namespace kvdepot::cache
