#include "server/cache/eviction_order.h"

#include <tuple>

namespace kvdepot::cache {
namespace {

Object* HeadOf(const Queues::value_type& queue) { return queue.empty() ? nullptr : *queue.begin(); }

}  // namespace

bool GoesFirst::operator()(const Object* a, const Object* b) const {
  // Among objects last used together, the later chunk goes first.
  return std::tuple(a->last_use_, b->position_, a) < std::tuple(b->last_use_, a->position_, b);
}

void EvictionOrder::Add(Object& object) {
  auto& queue = object.shelf().tenant.evictable[QueueOf(object)];
  Object* const head = HeadOf(queue);
  queue.insert(&object);
  ReplaceHead(QueueOf(object), head, HeadOf(queue));
}

void EvictionOrder::Remove(Object& object) {
  auto& queue = object.shelf().tenant.evictable[QueueOf(object)];
  Object* const head = HeadOf(queue);
  queue.erase(&object);
  ReplaceHead(QueueOf(object), head, HeadOf(queue));
}

Object* EvictionOrder::FirstIn(const Queues& queues) const {
  if (Object* const spare = HeadOf(queues.back())) return spare;
  std::array<Policy::Candidate, kKinds> candidates;
  size_t count = 0;
  for (Kind kind = 0; kind < kKinds; ++kind) {
    if (const Object* head = HeadOf(queues[kind])) candidates[count++] = {head->last_use_, kind};
  }
  if (count == 0) return nullptr;
  return HeadOf(queues[policy_.Choose(std::span(candidates).first(count))]);
}

void EvictionOrder::ReplaceHead(size_t queue, Object* before, Object* after) {
  if (before == after) return;
  if (before != nullptr) heads_[queue].erase(before);
  if (after != nullptr) heads_[queue].insert(after);
}

}  // namespace kvdepot::cache
