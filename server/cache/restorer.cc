#include "server/cache/restorer.h"

#include "server/cache/labels.h"

namespace kvdepot::cache {

Restorer::Restorer(Cache& cache, memory::Catalog& catalog,
                   std::span<const memory::Catalog::Id> records)
    : cache_(cache), catalog_(catalog), open_(cache) {
  const absl::MutexLock lock(&cache_.mutex_);
  for (const memory::Catalog::Id id : records) {
    const memory::Catalog::Record record = catalog_.Read(id);
    if (!record.places.empty()) {
      objects_.emplace_back(ObjectHint::Decode(record.hint).last_use, id);
    } else if (const std::optional<SpaceLabel> label = SpaceLabel::Decode(record.label);
               label && cache_.index_.Find(label->space.id) == nullptr) {
      shelves_[label->serial] = &open_.Add(cache_.index_.Reopen(label->space, label->serial, id));
    } else {
      catalog_.Remove(id);
    }
  }
}

std::vector<Space> Restorer::Spaces() const {
  std::vector<Space> spaces;
  spaces.reserve(shelves_.size());
  for (const auto& [serial, shelf] : shelves_) spaces.push_back(shelf->space);
  return spaces;
}

Restorer::Totals Restorer::Restore() {
  std::ranges::sort(objects_);
  std::vector<Object*> restored;
  const absl::MutexLock lock(&cache_.mutex_);
  // The clock starts again, so only the order of the old times is kept.
  for (uint64_t previous = UINT64_MAX; const auto& [last_use, id] : objects_) {
    if (std::exchange(previous, last_use) != last_use) ++cache_.clock_;
    if (Object* const object = Insert(id, cache_.clock_)) restored.push_back(object);
  }
  Index& index = cache_.index_;
  for (Object* const object : restored) {
    if (!object->shelf().space.reach) index.Link(*object);
  }
  for (Object* const object : restored) index.Unpin(*object);
  while (index.objects() > cache_.max_objects_ && cache_.EvictOne()) {
  }

  Totals totals{.objects = index.objects()};
  for (const auto& [serial, shelf] : shelves_) totals.bytes += shelf->bytes;
  return totals;
}

Object* Restorer::Insert(memory::Catalog::Id id, Time now) {
  const memory::Catalog::Record record = catalog_.Read(id);
  memory::Allocation bytes = cache_.allocator_.Adopt(id, record.places);
  const std::optional<ObjectLabel> label = ObjectLabel::Decode(record.label);
  const auto found = label ? shelves_.find(label->serial) : shelves_.end();
  if (!label || found == shelves_.end()) return nullptr;
  Shelf& shelf = *found->second;
  const Object::Origin origin{.epoch = cache_.epoch_,
                              .is_private = true,
                              .coded = label->coded != 0,
                              .provenance = label->provenance};
  if (shelf.Find(label->key) != nullptr ||
      bytes.size() != memory::Allocator::Aligned(shelf.space.StoredBytes(origin.coded))) {
    return nullptr;
  }
  ObjectHint hint = ObjectHint::Decode(record.hint);
  hint.last_use = now;
  return &cache_.index_.Reinsert(
      std::make_unique<Object>(shelf, label->key, label->parent, label->position, std::move(bytes),
                               origin),
      hint);
}

}  // namespace kvdepot::cache
