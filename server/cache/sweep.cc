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
  while (action_ != Action::kList && action_ != Action::kMove && !done()) Step();
}

std::vector<Event> Sweep::Step() {
  if (swept_objects_ > 0) Cache::LetOthersIn();
  std::vector<Event> events;
  Shelf& shelf = shelves_[shelf_];
  std::vector<Object*> to_move;

  absl::ReleasableMutexLock lock(&cache_.mutex_);
  for (Object* const object : shelf.objects.Next(cursor_)) {
    ++swept_objects_;
    swept_bytes_ += object->stored_bytes();
    switch (action_) {
      case Action::kList:
        if (!shelf.purged) events.push_back(Event::Of(Event::Kind::kStored, *object));
        break;
      case Action::kHold:
      case Action::kRelease:
        cache_.index_.SetHeld(*object, action_ == Action::kHold);
        break;
      case Action::kMove:
        if (object->gpu_only() || !cache_.allocator_.IsInRetiredSegment(object->bytes())) break;
        cache_.index_.Pin(*to_move.emplace_back(object), /*now=*/0);
        break;
      case Action::kPurge:
        cache_.index_.Discard(*object);
    }
  }
  lock.Release();

  for (Object* const object : to_move) Move(*object);
  if (cursor_ == ObjectTable<Object>::kEnd) {
    cursor_ = 0;
    ++shelf_;
  }
  return events;
}

void Sweep::Move(Object& object) {
  const memory::Allocation& old_bytes = object.bytes();
  std::optional<memory::Allocation> room;
  {
    const absl::MutexLock lock(&cache_.mutex_);
    room = cache_.Allocate(object.stored_bytes(), old_bytes.node());
  }
  if (room) room->CopyFrom(old_bytes);
  const absl::MutexLock lock(&cache_.mutex_);
  if (room && !object.shelf().purged) cache_.index_.Replace(object, *std::move(room));
  cache_.index_.Unpin(object);
}

}  // namespace kvdepot::cache
