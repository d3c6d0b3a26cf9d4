#include "server/cache/sweep.h"

namespace kvdepot::cache {

Sweep::Sweep(Cache& cache, const Filter& filter, Action action)
    : cache_(cache), action_(action), shelves_(cache) {
  const absl::MutexLock lock(&cache_.mutex_);
  std::vector<const Space*> spaces;
  for (const auto& [id, shelf] : cache_.index_.shelves()) {
    if (filter(shelf->space)) spaces.push_back(&shelf->space);
  }
  for (const Space* space : spaces) {
    Shelf& shelf = shelves_.Add(cache_.index_.Open(*space));
    std::vector<Key>& keys = keys_.emplace_back();
    keys.reserve(shelf.objects.size());
    for (const std::unique_ptr<Object>& object : shelf.objects) keys.push_back(object->key());
    total_objects_ += keys.size();
    if (action_ == Action::kPurge) cache_.index_.Purge(shelf);
  }
}

Sweep::~Sweep() {
  while (action_ != Action::kList && !done()) Step();
}

std::vector<Event> Sweep::Step() {
  constexpr size_t kObjectsAtOnce = 1024;
  std::vector<Event> events;
  Shelf& shelf = shelves_[shelf_];
  std::vector<Key>& keys = keys_[shelf_];

  const absl::MutexLock lock(&cache_.mutex_);
  for (size_t i = 0; i < kObjectsAtOnce && !keys.empty(); ++i, keys.pop_back()) {
    ++swept_objects_;
    Object* const object = shelf.Find(keys.back());
    if (object == nullptr) continue;
    swept_bytes_ += object->stored_bytes();
    if (action_ == Action::kPurge) {
      cache_.index_.Discard(*object);
    } else if (action_ != Action::kList) {
      cache_.index_.SetHeld(*object, action_ == Action::kHold);
    } else if (!shelf.purged) {
      events.push_back(Event::Of(Event::Kind::kStored, *object));
    }
  }
  if (keys.empty()) ++shelf_;
  return events;
}

}  // namespace kvdepot::cache
