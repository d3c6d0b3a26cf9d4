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
  auto& queue = object.shelf().tenant.evictable[object.bytes_.node()][QueueOf(object)];
  Object* const head = HeadOf(queue);
  queue.insert(&object);
  ReplaceHead(object, head, HeadOf(queue));
}

void EvictionOrder::Remove(Object& object) {
  auto& queue = object.shelf().tenant.evictable[object.bytes_.node()][QueueOf(object)];
  Object* const head = HeadOf(queue);
  queue.erase(&object);
  ReplaceHead(object, head, HeadOf(queue));
}

Object* EvictionOrder::FirstIn(const QueuesByNode& queues_by_node, int node) const {
  Object* spare = nullptr;
  absl::InlinedVector<Object*, 2 * kKinds> heads;
  absl::InlinedVector<Policy::Candidate, 2 * kKinds> candidates;
  for (const auto& [its_node, queues] : queues_by_node) {
    const bool near = its_node == node && node != memory::kAnyNode && queues_by_node.size() > 1;
    if (!queues.back().empty() && (near || spare == nullptr)) spare = HeadOf(queues.back());
    for (Kind kind = 0; kind < kKinds; ++kind) {
      if (queues[kind].empty()) continue;
      candidates.push_back({heads.emplace_back(HeadOf(queues[kind]))->last_use_, kind, near});
    }
  }
  return spare != nullptr || heads.empty() ? spare : heads[policy_.Choose(candidates)];
}

void EvictionOrder::ReplaceHead(const Object& changed, Object* before, Object* after) {
  if (before == after) return;
  auto& heads = heads_[changed.bytes_.node()][QueueOf(changed)];
  if (before != nullptr) heads.erase(before);
  if (after != nullptr) heads.insert(after);
}

}  // namespace kvdepot::cache
