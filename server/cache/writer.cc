#include "server/cache/writer.h"

#include <algorithm>

namespace kvdepot::cache {

Writer::Writer(Cache& cache, std::span<const Space> spaces, Chain chain, int node)
    : cache_(cache), spaces_(spaces), chain_(std::move(chain)), node_(node), pins_(&cache) {
  for (const Space& space : spaces_) chunk_bytes_ += space.object_bytes;
}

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
  const absl::MutexLock lock(&cache_.mutex_);
  if (next_chunk_ == 0) Begin();
  std::vector<std::pair<uint32_t, uint32_t>> lacking;
  uint64_t bytes = 0;
  for (; !done() && (bytes == 0 || bytes + chunk_bytes_ <= max_bytes); ++next_chunk_) {
    for (uint32_t space = 0; space < spaces_.size(); ++space) {
      if (!NeedsCopy(space, next_chunk_, has)) continue;
      lacking.emplace_back(next_chunk_, space);
      bytes += spaces_[space].object_bytes;
    }
  }

  // Room that is freed together joins up, and the batch then crosses the link in few copies.
  cache_.MakeRoom(bytes);
  std::vector<Reservation> batch;
  for (const auto& [chunk, space] : lacking) {
    std::optional<memory::Allocation> room = cache_.Allocate(spaces_[space].object_bytes, node_);
    if (!room) break;
    batch.push_back({chunk, space, *std::move(room)});
  }
  tally_.shed += lacking.size() - batch.size();
  return batch;
}

bool Writer::NeedsCopy(uint32_t space, uint32_t chunk, Source has) {
  if (Object* object = cache_.index_.Find({spaces_[space].id, chain_.keys[chunk]})) {
    cache_.index_.Pin(*object, now_);
    Settle(*object, spaces_[space], chunk);
    ++tally_.present;
  } else if (!has(space, chunk)) {
    ++tally_.skipped;
  } else if (tally_.shed > 0) {  // What follows a dropped chunk could never be hit.
    ++tally_.shed;
  } else {
    return true;
  }
  return false;
}

void Writer::Publish(std::vector<Reservation> batch) {
  const absl::MutexLock lock(&cache_.mutex_);
  for (Reservation& reservation : batch) {
    const uint32_t chunk = reservation.chunk;
    const Space& space = spaces_[reservation.space];
    const ObjectId id{space.id, chain_.keys[chunk]};
    Object* object = cache_.index_.Find(id);
    if (object != nullptr) {
      cache_.index_.Pin(*object, now_);
      ++tally_.present;
    } else {
      const Key& parent = chunk == 0 ? chain_.parent : chain_.keys[chunk - 1];
      object = &cache_.index_.Insert(std::make_unique<Object>(id, parent, chain_.position + chunk,
                                                              std::move(reservation.bytes)),
                                     now_);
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
