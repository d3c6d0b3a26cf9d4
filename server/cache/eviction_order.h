#pragma once

#include "server/cache/object.h"
#include "server/cache/policy/policy.h"

namespace kvdepot::cache {

// The objects that may go, in order: for each tenant, and over all. Spare objects go before all
// others. Then the policy chooses a kind, whose least recently used object goes. Not thread-safe.
class EvictionOrder {
 public:
  explicit EvictionOrder(const Policy& policy) : policy_(policy) {}

  // What orders an object must not change between these two.
  void Add(Object& object);
  void Remove(Object& object);

  // Null if nothing can go.
  Object* First() const { return FirstIn(heads_); }
  Object* First(const Tenant& tenant) const { return FirstIn(tenant.evictable); }

 private:
  static size_t QueueOf(const Object& object) { return object.spare_ ? kKinds : object.kind_; }

  Object* FirstIn(const Queues& queues) const;
  void ReplaceHead(size_t queue, Object* before, Object* after);

  const Policy& policy_;
  Queues heads_;  // The first of each tenant's queues.
};

}  // namespace kvdepot::cache
