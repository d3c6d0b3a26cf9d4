#include "server/cache/index.h"

#include <tuple>

namespace kvdepot::cache {

bool Index::GoesFirst::operator()(const Object* a, const Object* b) const {
  // Among objects last used together, the later chunk goes first.
  return std::tuple(!a->spare_, a->last_use_, b->position_, a) <
         std::tuple(!b->spare_, b->last_use_, a->position_, b);
}

Object* Index::Find(const ObjectId& id) const {
  const auto found = objects_.find(id);
  return found == objects_.end() ? nullptr : found->get();
}

Object& Index::Insert(std::unique_ptr<Object> object, uint64_t now) {
  object->last_use_ = now;
  object->pins_ = 1;
  ++pinned_objects_;
  return **objects_.insert(std::move(object)).first;
}

void Index::Pin(Object& object, uint64_t now) {
  if (IsEvictable(object)) evictable_.erase(&object);
  if (object.pins_++ == 0) ++pinned_objects_;
  object.last_use_ = std::max(object.last_use_, now);
}

void Index::Unpin(Object& object) {
  if (--object.pins_ == 0) --pinned_objects_;
  if (IsEvictable(object)) evictable_.insert(&object);
}

void Index::Link(Object& object) {
  if (object.holds_parent_ || object.position_ == 0) return;
  Object* const parent = Find({object.id_.space, object.parent_});
  if (parent == nullptr || parent->position_ >= object.position_) return;
  if (IsEvictable(*parent)) evictable_.erase(parent);
  ++parent->children_;
  object.holds_parent_ = true;
}

bool Index::EvictOne() {
  if (evictable_.empty()) return false;
  const Object& victim = **evictable_.begin();
  evictable_.erase(evictable_.begin());
  if (victim.holds_parent_) {
    Object& parent = *Find({victim.id_.space, victim.parent_});
    --parent.children_;
    if (IsEvictable(parent)) evictable_.insert(&parent);
  }
  objects_.erase(objects_.find(victim.id_));
  return true;
}

}  // namespace kvdepot::cache
