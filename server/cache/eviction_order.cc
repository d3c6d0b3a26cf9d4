#include "server/cache/eviction_order.h"

#include <tuple>

namespace kvdepot::cache {

bool EvictionOrder::GoesFirst::operator()(const Object* a, const Object* b) const {
  return std::tuple(a->last_use_, b->position_, a) < std::tuple(b->last_use_, a->position_, b);
}

EvictionOrder::Place EvictionOrder::PlaceOf(const Object& object) {
  const Kind kind = object.retained_ ? kRetained : object.kind_;
  return {&object.shelf_.tenant, object.bytes_.node(), object.spare_ ? kSpare : kind};
}

bool EvictionOrder::RetentionLimit::IsExceededBy(const Tenant& tenant) const {
  const uint64_t bytes = std::min(pool_bytes / tenants, tenant.quota_bytes.value_or(UINT64_MAX));
  return tenant.retained_bytes > bytes / 2 || tenant.retained_objects > pool_objects / tenants / 2;
}

void EvictionOrder::Add(Object& object) {
  queues_[PlaceOf(object)].insert(&object);
  if (object.spare_) last_choice_.reset();
}

void EvictionOrder::Remove(Object& object) {
  const auto queue = queues_.find(PlaceOf(object));
  queue->second.erase(&object);
  if (queue->second.empty()) queues_.erase(queue);
}

Object* EvictionOrder::First(const Need& need, Time now) {
  if (Object* const again = ChooseAgain(need, now)) return again;
  Object* first = Gather(need);
  if (first == nullptr && !ends_.empty()) first = ends_[policy_.Choose(candidates_, now)];
  if (first != nullptr) last_choice_ = {need, now, PlaceOf(*first), first->last_use_};
  return first;
}

bool EvictionOrder::Declines(const Need& need, const Newcomer& newcomer, Time now) {
  if (Gather(need) != nullptr || ends_.empty()) return false;
  if (!newcomer.kind) return true;
  candidates_.push_back({now, *newcomer.kind, /*near=*/false});
  const size_t chosen = policy_.Choose(candidates_, now);
  return chosen == ends_.size() || newcomer.needs(*ends_[chosen]);
}

Object* EvictionOrder::ChooseAgain(const Need& need, Time now) const {
  if (!last_choice_ || last_choice_->need != need || last_choice_->made_at != now) return nullptr;
  if (last_choice_->place.kind == kRetained) return nullptr;  // The limit may be met by now.
  const auto queue = queues_.find(last_choice_->place);
  if (queue == queues_.end()) return nullptr;
  for (Object* const end : {*queue->second.begin(), *queue->second.rbegin()}) {
    if (end->last_use_ == last_choice_->last_use) return end;
  }
  return nullptr;
}

Object* EvictionOrder::Gather(const Need& need) {
  ends_.clear();
  candidates_.clear();
  Object* spare = nullptr;
  Object* retained = nullptr;
  const auto keep_first = [](Object*& first, Object* other) {
    if (first == nullptr || GoesFirst()(other, first)) first = other;
  };
  auto next = queues_.lower_bound({need.tenant, memory::kAnyNode, 0});
  for (; next != queues_.end(); ++next) {
    const auto& [place, queue] = *next;
    if (need.tenant != nullptr && place.tenant != need.tenant) break;
    if (place.kind == kSpare) {
      keep_first(spare, *queue.begin());
      continue;
    }
    if (place.kind == kRetained) {
      keep_first(retained, *queue.begin());
      if (!retention_limit_.IsExceededBy(*place.tenant)) continue;
      candidates_.push_back({ends_.emplace_back(*queue.begin())->last_use_, kUnknownKind, false});
      continue;
    }
    const bool near = place.node == need.node && need.node != memory::kAnyNode;
    candidates_.push_back({ends_.emplace_back(*queue.begin())->last_use_, place.kind, near});
    if (queue.size() == 1) continue;
    candidates_.push_back({ends_.emplace_back(*queue.rbegin())->last_use_, place.kind, near});
  }
  return spare == nullptr && ends_.empty() ? retained : spare;
}

}  // namespace kvdepot::cache
