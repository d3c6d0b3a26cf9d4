#pragma once

#include "server/cache/object.h"

namespace kvdepot::cache {

// The objects that may go, in order: for each tenant, and over all. Spare objects go before all
// others; within each class, the least recently used. Not thread-safe.
class EvictionOrder {
 public:
  // What orders an object must not change between these two.
  void Add(Object& object);
  void Remove(Object& object);

  // Null if nothing can go.
  Object* First() const { return heads_.empty() ? nullptr : *heads_.begin(); }
  static Object* First(const Tenant& tenant) {
    return tenant.evictable.empty() ? nullptr : *tenant.evictable.begin();
  }

 private:
  void ReplaceHead(Object* before, Object* after);

  absl::btree_set<Object*, GoesFirst> heads_;  // The first of each tenant.
};

}  // namespace kvdepot::cache
