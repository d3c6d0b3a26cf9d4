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
    total_objects_ += shelf.objects.size();
    if (action_ == Action::kPurge) cache_.index_.Purge(shelf);
  }
}

Sweep::~Sweep() {
  while (action_ != Action::kList && !done()) Step();
}

std::vector<Event> Sweep::Step() {
  if (swept_objects_ > 0) Cache::LetOthersIn();
  std::vector<Event> events;
  Shelf& shelf = shelves_[shelf_];

  const absl::MutexLock lock(&cache_.mutex_);
  for (Object* const object : shelf.objects.Next(cursor_)) {
    ++swept_objects_;
    swept_bytes_ += object->stored_bytes();
    if (action_ == Action::kPurge) {
      cache_.index_.Discard(*object);
    } else if (action_ != Action::kList) {
      cache_.index_.SetHeld(*object, action_ == Action::kHold);
    } else if (!shelf.purged) {
      events.push_back(Event::Of(Event::Kind::kStored, *object));
    }
  }
  if (cursor_ == ObjectTable<Object>::kEnd) {
    cursor_ = 0;
    ++shelf_;
  }
  return events;
}

}  // namespace kvdepot::cache
