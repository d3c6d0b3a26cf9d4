#pragma once

#include <absl/container/btree_set.h>
#include <absl/functional/function_ref.h>

#include <map>

#include "server/cache/object.h"

namespace kvdepot::cache {

// The objects that may go, in one queue for each tenant, NUMA node and kind. Spare objects go
// before all others. Then the policy chooses among both ends of each queue, since the youngest of a
// kind may be the one that will be needed last. Retained objects go after all others, unless their
// tenant retains more than its share; then they go in the order of LRU. Not thread-safe.
class EvictionOrder {
 public:
  // Where room is wanted.
  struct Need {
    bool operator==(const Need&) const = default;

    const Tenant* tenant = nullptr;  // Null for any.
    int node = memory::kAnyNode;
  };

  struct Newcomer {
    std::optional<Kind> kind;  // Unset if it cannot be hit, and so may replace only a spare object.
    absl::FunctionRef<bool(const Object&)> needs;  // Whether it cannot be hit without that object.
  };

  // Hints are honoured for half of the pool, in equal parts for the tenants that give them.
  struct RetentionLimit {
    bool IsExceededBy(const Tenant& tenant) const;

    uint64_t pool_bytes = 0;
    uint64_t pool_objects = 0;
    size_t tenants = 0;  // That have a retained object.
  };

  explicit EvictionOrder(const Policy& policy) : policy_(policy) {}

  RetentionLimit& retention_limit() { return retention_limit_; }

  // What orders an object must not change between these two.
  void Add(Object& object);
  void Remove(Object& object);

  // Null if nothing can go.
  Object* First(const Need& need, Time now);
  // Whether a new object is not worth what would be evicted for it.
  bool Declines(const Need& need, const Newcomer& newcomer, Time now);

 private:
  static constexpr Kind kSpare = std::numeric_limits<Kind>::max();
  static constexpr Kind kRetained = kSpare - 1;

  struct Place {
    auto operator<=>(const Place&) const = default;

    const Tenant* tenant;
    int node;
    Kind kind;
  };
  // Least recently used first; and among objects that were used together, the later chunk.
  struct GoesFirst {
    bool operator()(const Object* a, const Object* b) const;
  };
  // Objects that were used together are worth the same, so one choice serves for all of them.
  struct Choice {
    Need need;
    Time made_at;
    Place place;
    Time last_use;
  };

  static Place PlaceOf(const Object& object);
  Object* ChooseAgain(const Need& need, Time now) const;
  // Fills the two vectors. Returns an object if the policy has no say: a spare one, or a retained
  // one if there is no other.
  Object* Gather(const Need& need);

  const Policy& policy_;
  RetentionLimit retention_limit_;
  std::map<Place, absl::btree_set<Object*, GoesFirst>> queues_;  // None is empty.
  std::optional<Choice> last_choice_;
  std::vector<Object*> ends_;
  std::vector<Policy::Candidate> candidates_;
};

}  // namespace kvdepot::cache
