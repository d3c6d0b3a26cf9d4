#include "server/cache/leased_chunks.h"

#include <algorithm>

namespace kvdepot::cache {

LeasedChunks::LeasedChunks(const Pins& share, const Space& space, std::span<const Key> keys)
    : keys_(keys) {
  const auto in_space = [&](const Object* object) { return object->shelf().space.id == space.id; };
  const std::span<const Object* const> all = share.objects();
  const auto first = std::ranges::find_if(all, in_space);
  objects_ = {first, std::find_if_not(first, all.end(), in_space)};
  if (objects_.empty() || keys.empty()) return;

  // Either the load begins among the leased chunks, or they begin among its keys.
  const auto object = std::ranges::find(objects_, keys.front(), &Object::key);
  offset_ = object != objects_.end()
                ? object - objects_.begin()
                : keys.begin() - std::ranges::find(keys, objects_.front()->key());
}

const Object* LeasedChunks::Find(size_t chunk) const {
  const size_t index = chunk + offset_;
  if (index >= objects_.size()) return nullptr;
  const Object* const object = objects_[index];
  return object->key() == keys_[chunk] && !object->purged() ? object : nullptr;
}

}  // namespace kvdepot::cache
