#pragma once

#include "server/cache/object.h"
#include "server/cache/policy/policy.h"

namespace kvdepot::cache {

// The objects that may go, in order: for each tenant, and over all. Spare objects go before all
// others. Then the policy chooses among the least recently used objects of each kind and NUMA node.
// Not thread-safe.
class EvictionOrder {
 public:
  explicit EvictionOrder(const Policy& policy) : policy_(policy) {}

  // What orders an object must not change between these two.
  void Add(Object& object);
  void Remove(Object& object);

  // Null if nothing can go. Room is wanted on `node`.
  Object* First(int node) const { return FirstIn(heads_, node); }
  Object* First(const Tenant& tenant) const { return FirstIn(tenant.evictable, memory::kAnyNode); }

 private:
  static size_t QueueOf(const Object& object) { return object.spare_ ? kKinds : object.kind_; }

  Object* FirstIn(const QueuesByNode& queues, int node) const;
  void ReplaceHead(const Object& changed, Object* before, Object* after);

  const Policy& policy_;
  QueuesByNode heads_;  // The first of each tenant's queues.
};

}  // namespace kvdepot::cache
