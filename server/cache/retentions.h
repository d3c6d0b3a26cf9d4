#pragma once

#include <absl/container/btree_set.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <functional>
#include <map>
#include <span>
#include <string>

#include "server/cache/policy/policy.h"

namespace kvdepot::cache {

// The keys that hints have asked to retain, whether or not they are cached. A retention is a named
// set of one namespace's keys, with a time at which it ends. Not thread-safe.
class Retentions {
 public:
  struct Hint {
    std::string tenant;
    Key name_space{};
    Key id{};  // Covers those two and the name.
    std::span<const Key> keys;
  };

  // Is called when a key enters its first retention, and when it leaves its last.
  using OnChange = std::function<void(const Key& name_space, const Key& key, bool is_retained)>;

  explicit Retentions(OnChange on_change) : on_change_(std::move(on_change)) {}

  // Adds the keys to the retention, and makes it last at least until `end`. At the limit on keys,
  // the tenant that has most loses the retentions that would end first.
  void Add(const Hint& hint, Time end);
  void Remove(const Key& id);
  // Removes some of those that have ended. Returns whether more may have.
  bool Expire(Time now);

  bool Covers(const Key& name_space, const Key& key) const {
    return !counts_.empty() && counts_.contains({name_space, key});
  }
  size_t size() const { return retentions_.size(); }
  // How many a limit has ended early.
  uint64_t dropped() const { return dropped_; }

 private:
  struct Holdings {
    absl::btree_set<std::pair<Time, Key>> by_end;  // Never empty.
    size_t keys = 0;
  };
  using Tenants = std::map<std::string, Holdings>;

  struct Retention {
    Tenants::iterator tenant;
    Key name_space{};
    Time end = 0;
    absl::flat_hash_set<Key> keys;
  };

  void DropWhileOverLimit();

  const OnChange on_change_;
  Tenants tenants_;
  absl::flat_hash_map<Key, Retention> retentions_;
  // By namespace and key: how many retentions have it.
  absl::flat_hash_map<std::pair<Key, Key>, uint32_t> counts_;
  size_t keys_ = 0;    // The sum of those.
  Time next_end_ = 0;  // None ends sooner.
  uint64_t dropped_ = 0;
};

}  // namespace kvdepot::cache
