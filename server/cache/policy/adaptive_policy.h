#pragma once

#include <deque>

#include "server/cache/policy/history.h"
#include "server/cache/policy/recent_map.h"

namespace kvdepot::cache {

// Evicts what promises the fewest hits for the time that it is kept, as learnt for each scope
// apart. docs/eviction.md gives the whole picture.
//
// A request is its lookup, which alone shows the whole prompt, and shows it once. Its stores come
// in parts, and from every rank, so they only collect the kinds that the lookup left for them.
class AdaptivePolicy final : public Policy {
 public:
  // Further scopes get the unknown kind, until one of these has been idle for a pool of stores.
  static constexpr size_t kMostScopes = 16;

  std::vector<Kind> OnLookup(uint64_t scope, std::span<const Key> keys, const Found& found,
                             Time now) override;
  std::vector<Kind> OnStore(uint64_t scope, const Key* parent, std::span<const Key> keys,
                            Time now) override;
  void OnPublish(uint64_t scope, const Shares& shares, Time now) override;
  size_t Choose(std::span<const Candidate> candidates, Time now) const override;

 private:
  // Amounts are in pools, or for a scope's own stores, in its tenant's quota if that is less.
  struct Scope {
    bool IsScanning() const;
    // By what factor the oldest object must be worth more than one of these, to be spared for it.
    double Caution() const;

    uint64_t id = 0;
    Kind first_kind = 0;
    History history;
    double last_use = 0;  // The policy's `stored_` then.
    double unreused = 0;  // What it has stored since a chunk of its was last used a second time.
    double passed = 0;    // What anyone has stored.
    std::deque<std::pair<double, Time>> recent_passes;  // From half a pool ago on.
  };
  // What a lookup leaves on each chunk that it missed.
  struct Note {
    double left_at = 0;  // The policy's `stored_` then.
    Kind kind = kUnknownKind;
    bool stored = false;
  };

  // Null if there are too many.
  Scope* Use(uint64_t id);
  // The least goes.
  double Priority(const Candidate& candidate, bool is_oldest, Time now) const;

  std::vector<std::unique_ptr<Scope>> scopes_;  // In the order of their kinds.
  RecentMap<Note> notes_;
  double stored_ = 0;  // In pools.
};

}  // namespace kvdepot::cache
