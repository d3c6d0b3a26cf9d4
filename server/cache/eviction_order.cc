#include "server/cache/eviction_order.h"

#include <tuple>

namespace kvdepot::cache {

bool GoesFirst::operator()(const Object* a, const Object* b) const {
  // Among objects last used together, the later chunk goes first.
  return std::tuple(!a->spare_, a->last_use_, b->position_, a) <
         std::tuple(!b->spare_, b->last_use_, a->position_, b);
}

void EvictionOrder::Add(Object& object) {
  Tenant& tenant = object.shelf().tenant;
  Object* const head = First(tenant);
  tenant.evictable.insert(&object);
  ReplaceHead(head, First(tenant));
}

void EvictionOrder::Remove(Object& object) {
  Tenant& tenant = object.shelf().tenant;
  Object* const head = First(tenant);
  tenant.evictable.erase(&object);
  ReplaceHead(head, First(tenant));
}

void EvictionOrder::ReplaceHead(Object* before, Object* after) {
  if (before == after) return;
  if (before != nullptr) heads_.erase(before);
  if (after != nullptr) heads_.insert(after);
}

}  // namespace kvdepot::cache
