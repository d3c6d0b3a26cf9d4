#include "server/cache/sweep.h"

namespace kvdepot::cache {

Sweep::Sweep(Cache& cache, const Filter& filter, Action action, ObjectFilter selects)
    : cache_(cache), action_(action), selects_(std::move(selects)), shelves_(cache) {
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
  const bool must_end =
      action_ == Action::kPin || action_ == Action::kPurge || action_ == Action::kPurgeSome;
  while (must_end && !done()) Step();
}

std::vector<Event> Sweep::Step() {
  if (std::exchange(has_begun_, true)) Cache::LetOthersIn();
  std::vector<Event> events;
  Shelf& shelf = shelves_[shelf_];
  std::vector<Object*> to_move;

  absl::ReleasableMutexLock lock(&cache_.mutex_);
  for (Object* const object : shelf.objects.Next(cursor_)) {
    if (selects_ && !selects_(*object)) continue;
    ++swept_objects_;
    swept_bytes_ += object->stored_bytes();
    switch (action_) {
      case Action::kList:
        if (!shelf.purged) events.push_back(Event::Of(Event::Kind::kStored, *object));
        break;
      case Action::kPin:
        cache_.index_.SetHeld(*object, cache_.index_.IsPinnedKey(*object));
        break;
      case Action::kMove:
        if (object->gpu_only() || !cache_.allocator_.IsInRetiredSegment(object->bytes())) break;
        cache_.index_.Pin(*to_move.emplace_back(object), /*now=*/0);
        break;
      case Action::kPurge:
      case Action::kPurgeSome:
        cache_.index_.Drop(*object, Loss::Cause::kPurged);
        break;
      case Action::kExpire:
        cache_.index_.Drop(*object, Loss::Cause::kExpired);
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
  if (room && !object.purged() && object.shelf().Find(object.key()) == &object)
    cache_.index_.Replace(object, *std::move(room));
  cache_.index_.Unpin(object);
}

}  // namespace kvdepot::cache
