#include "server/cache/cache.h"

namespace kvdepot::cache {

Pins& Pins::operator=(Pins&& other) noexcept {
  std::swap(cache_, other.cache_);
  objects_.swap(other.objects_);
  return *this;
}

Pins::~Pins() {
  if (objects_.empty()) return;
  const absl::MutexLock lock(&cache_->mutex_);
  for (Object* object : objects_) {
    if (object != nullptr) cache_->index_.Unpin(*object);
  }
}

Cache::Hit Cache::Lookup(std::span<const std::span<const Space>> ranks, std::span<const Key> keys) {
  std::vector<const Space*> spaces;
  std::vector<Reach> reaches;
  for (const std::span<const Space> rank : ranks) {
    for (const Space& space : rank) {
      spaces.push_back(&space);
      reaches.push_back(space.reach);
    }
  }

  Hit hit;
  const absl::MutexLock lock(&mutex_);
  hit.chunks = LongestHit(reaches, keys.size(), [&](size_t space, uint32_t chunk) {
    mutex_.AssertHeld();
    return index_.Find({spaces[space]->id, keys[chunk]}) != nullptr;
  });
  ++clock_;
  for (const std::span<const Space> rank : ranks) {
    Pins& pins = hit.ranks.emplace_back(Pins(this));
    for (const Space& space : rank) {
      for (uint32_t chunk = FirstNeeded(space.reach, hit.chunks); chunk < hit.chunks; ++chunk) {
        Object& object = *index_.Find({space.id, keys[chunk]});
        index_.Pin(object, clock_);
        Index::Keep(object);
        if (!space.reach) index_.Link(object);  // It may have been stored before its parent.
        pins.objects_.push_back(&object);
      }
    }
  }
  return hit;
}

Pins Cache::Pin(const Space& space, std::span<const Key> keys,
                absl::FunctionRef<bool(size_t)> needed) {
  Pins pins(this);
  pins.objects_.resize(keys.size());
  const absl::MutexLock lock(&mutex_);
  ++clock_;
  for (size_t chunk = 0; chunk < keys.size(); ++chunk) {
    Object* const object = needed(chunk) ? index_.Find({space.id, keys[chunk]}) : nullptr;
    if (object == nullptr) continue;
    index_.Pin(*object, clock_);
    Index::Keep(*object);
    pins.objects_[chunk] = object;
  }
  return pins;
}

Cache::Report Cache::GetReport() const {
  const absl::MutexLock lock(&mutex_);
  return {index_.objects(), index_.pinned_objects(), evicted_objects_};
}

void Cache::MakeRoom(uint64_t bytes) {
  const uint64_t capacity = allocator_.capacity();
  while (bytes <= capacity && allocator_.used_bytes() > capacity - bytes && index_.EvictOne()) {
    ++evicted_objects_;
  }
}

std::optional<memory::Allocation> Cache::Allocate(uint64_t bytes, int node) {
  if (bytes > allocator_.capacity()) return std::nullopt;
  while (true) {
    std::optional<memory::Allocation> allocation = allocator_.Allocate(bytes, node);
    if (allocation || !index_.EvictOne()) return allocation;
    ++evicted_objects_;
  }
}

}  // namespace kvdepot::cache
