#include "server/cache/writer.h"

#include <algorithm>

namespace kvdepot::cache {

Writer::Writer(Cache& cache, std::span<const Space> spaces, Chain chain, int node)
    : cache_(cache), spaces_(spaces), chain_(std::move(chain)), node_(node), pins_(&cache) {}

void Writer::Begin() {
  Index& index = cache_.index_;
  now_ = ++cache_.clock_;
  const auto chunks = static_cast<uint32_t>(chain_.keys.size());
  if (chain_.ends_request) resume_points_.push_back(chunks);

  for (const Space& space : spaces_) {
    if (space.reach) continue;
    if (Object* parent = chain_.position > 0 ? index.Find({space.id, chain_.parent}) : nullptr) {
      index.Pin(*parent, now_);
      pins_.objects_.push_back(parent);
    }
    // Where this prompt leaves a cached one, a hit would have begun but for the windows.
    uint32_t shared = 0;
    while (shared < chunks && index.Find({space.id, chain_.keys[shared]}) != nullptr) ++shared;
    if (shared > 0 && shared < chunks) resume_points_.push_back(shared);
  }
  for (const Space& space : spaces_) {
    for (const uint32_t point : resume_points_) KeepEarlierChunks(space, point);
  }
}

void Writer::KeepEarlierChunks(const Space& space, uint32_t point) {
  Index& index = cache_.index_;
  const uint32_t reach = std::min(space.reach.value_or(0), chain_.position + point);
  Key key = chain_.parent;
  uint32_t position = chain_.position;
  for (uint32_t kept = point; kept < reach; ++kept) {
    Object* const object = index.Find({space.id, key});
    if (object == nullptr || object->position() >= position) return;
    index.Pin(*object, now_);
    Index::Keep(*object);
    pins_.objects_.push_back(object);
    key = object->parent();
    position = object->position();
  }
}

std::vector<Writer::Reservation> Writer::Reserve(uint64_t max_bytes, Source has) {
  uint64_t chunk_bytes = 0;
  for (const Space& space : spaces_) chunk_bytes += space.object_bytes;

  std::vector<Reservation> batch;
  const absl::MutexLock lock(&cache_.mutex_);
  if (next_chunk_ == 0) Begin();
  for (uint64_t bytes = 0; !done() && (bytes == 0 || bytes + chunk_bytes <= max_bytes);
       ++next_chunk_) {
    const size_t before = batch.size();
    for (uint32_t space = 0; space < spaces_.size(); ++space) ReserveObject(space, has, batch);
    for (size_t i = before; i < batch.size(); ++i) bytes += spaces_[batch[i].space].object_bytes;
  }
  return batch;
}

void Writer::ReserveObject(uint32_t space, Source has, std::vector<Reservation>& batch) {
  if (Object* object = cache_.index_.Find({spaces_[space].id, chain_.keys[next_chunk_]})) {
    cache_.index_.Pin(*object, now_);
    Settle(*object, spaces_[space], next_chunk_);
    ++tally_.present;
  } else if (!has(space, next_chunk_)) {
    ++tally_.skipped;
  } else if (auto bytes =
                 shedding_ ? std::nullopt : cache_.Allocate(spaces_[space].object_bytes, node_)) {
    batch.push_back({next_chunk_, space, *std::move(bytes)});
  } else {
    shedding_ = true;
    ++tally_.shed;
  }
}

void Writer::Publish(std::vector<Reservation> batch) {
  const absl::MutexLock lock(&cache_.mutex_);
  for (auto& [chunk, space_index, bytes] : batch) {
    const Space& space = spaces_[space_index];
    const ObjectId id{space.id, chain_.keys[chunk]};
    Object* object = cache_.index_.Find(id);
    if (object != nullptr) {
      cache_.index_.Pin(*object, now_);
      ++tally_.present;
    } else {
      const Key& parent = chunk == 0 ? chain_.parent : chain_.keys[chunk - 1];
      object = &cache_.index_.Insert(
          std::make_unique<Object>(id, parent, chain_.position + chunk, std::move(bytes)), now_);
      ++tally_.stored;
      tally_.stored_bytes += space.object_bytes;
    }
    Settle(*object, space, chunk);
  }
}

void Writer::Settle(Object& object, const Space& space, uint32_t chunk) {
  const auto needs_chunk = [&](uint32_t point) {
    return FirstNeeded(space.reach, point) <= chunk && chunk < point;
  };
  if (space.reach && std::ranges::none_of(resume_points_, needs_chunk)) {
    cache_.index_.Unpin(object);  // Spare, so even this store may reuse its room.
    return;
  }
  Index::Keep(object);
  if (!space.reach) cache_.index_.Link(object);
  pins_.objects_.push_back(&object);
}

}  // namespace kvdepot::cache
