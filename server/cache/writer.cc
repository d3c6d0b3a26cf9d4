#include "server/cache/writer.h"

#include <algorithm>

namespace kvdepot::cache {

Writer::Writer(Cache& cache, std::span<const Space> spaces, Chain chain, int node)
    : cache_(cache), shelves_(cache), chain_(std::move(chain)), node_(node), pins_(&cache) {
  const absl::MutexLock lock(&cache_.mutex_);
  for (const Space& space : spaces) {
    shelves_.Add(cache_.index_.Open(space));
    chunk_bytes_ += space.object_bytes;
  }
  epoch_ = cache_.epoch_;
  cache_.writer_epochs_.insert(epoch_);
  admission_.Announce();
}

Writer::~Writer() {
  const absl::MutexLock lock(&cache_.mutex_);
  cache_.writer_epochs_.erase(cache_.writer_epochs_.find(epoch_));
  admission_.Withdraw();
  if (!chain_.instance) return;
  for (const auto& [space, chunk] : claimed_) {
    shelves_[space].claims.erase({*chain_.instance, chain_.keys[chunk]});
  }
}

void Writer::Claim(Predicate has) {
  if (!chain_.instance) return;
  for (uint32_t space = 0; space < shelves_.size(); ++space) {
    Shelf& shelf = shelves_[space];
    if (!shelf.space.replicated) continue;
    for (uint32_t chunk = 0; chunk < chain_.keys.size(); ++chunk) {
      if (!has(space, chunk)) continue;
      if (shelf.claims.emplace(*chain_.instance, chain_.keys[chunk]).second) {
        claimed_.emplace_back(space, chunk);
      } else {
        left_to_others_.emplace(space, chunk);
      }
    }
  }
}

void Writer::Begin() {
  now_ = cache_.Tick();
  const Key* const before = chain_.position > 0 ? &chain_.parent : nullptr;
  kinds_ = chain_.is_fetched
               ? std::vector(chain_.keys.size(), kUnknownKind)
               : cache_.policy_->OnStore(shelves_[0].space.scope(), before, chain_.keys, now_);
  const auto chunks = static_cast<uint32_t>(chain_.keys.size());
  if (chain_.ends_request) resume_points_.push_back(chunks);

  for (size_t space = 0; space < shelves_.size(); ++space) {
    const Shelf& shelf = shelves_[space];
    if (shelf.space.reach) continue;
    if (Object* parent = before != nullptr ? shelf.Find(*before) : nullptr) {
      cache_.index_.Pin(*parent, now_);
      pins_.objects_.push_back(parent);
    }
    // Where this prompt leaves a cached one, a hit would have begun but for the windows.
    uint32_t shared = 0;
    while (shared < chunks && shelf.Find(chain_.keys[shared]) != nullptr) ++shared;
    if (shared > 0 && shared < chunks) resume_points_.push_back(shared);
  }
  for (size_t space = 0; space < shelves_.size(); ++space) {
    for (const uint32_t point : resume_points_) KeepEarlierChunks(shelves_[space], point);
  }
}

void Writer::KeepEarlierChunks(const Shelf& shelf, uint32_t point) {
  const uint32_t reach = std::min(shelf.space.reach.value_or(0), chain_.position + point);
  Key key = chain_.parent;
  uint32_t position = chain_.position;
  for (uint32_t kept = point; kept < reach; ++kept) {
    Object* const object = shelf.Find(key);
    if (object == nullptr || object->position() >= position) return;
    cache_.index_.Pin(*object, now_);
    cache_.index_.Keep(*object);
    pins_.objects_.push_back(object);
    key = object->parent();
    position = object->position();
  }
}

std::vector<Writer::Reservation> Writer::Reserve(uint64_t max_bytes, Predicate has,
                                                 Predicate coded) {
  const absl::MutexLock lock(&cache_.mutex_);
  if (next_chunk_ == 0) {
    Begin();
    Claim(has);
  }
  std::vector<Need> needs;
  uint64_t bytes = 0;
  for (; !done() && (bytes == 0 || bytes + chunk_bytes_ <= max_bytes); ++next_chunk_) {
    for (uint32_t space = 0; space < shelves_.size(); ++space) {
      if (!NeedsCopy(space, next_chunk_, has)) continue;
      needs.push_back({next_chunk_, space, coded(space, next_chunk_)});
      bytes += shelves_[space].space.StoredBytes(needs.back().coded);
    }
  }
  if (needs.empty()) return {};
  const uint32_t first = needs.front().chunk;
  if (admission_.Admits(chain_.keys[first], bytes, kinds_[first])) return Allocate(needs);
  for (const Need& need : needs) Forgo(need.chunk, Loss::Cause::kDeclined);
  return {};
}

std::vector<Writer::Reservation> Writer::ReserveAgain(std::span<const Need> needs) {
  const absl::MutexLock lock(&cache_.mutex_);
  return Allocate(needs);
}

std::vector<Writer::Reservation> Writer::Allocate(std::span<const Need> needs) {
  const auto bytes_of = [this](const Need& need) {
    return shelves_[need.space].space.StoredBytes(need.coded);
  };
  // A tenant at its quota takes the room from itself, not from the others.
  size_t allowed = 0;
  uint64_t bytes = 0;
  for (; allowed < needs.size(); ++allowed) {
    if (!cache_.MakeRoomInQuota(shelves_[0].tenant, bytes + bytes_of(needs[allowed]))) break;
    bytes += bytes_of(needs[allowed]);
  }
  // Room that is freed together joins up, and the batch then crosses the link in few copies.
  cache_.MakeRoomInPool(bytes, node_);
  std::vector<Reservation> batch;
  for (const Need& need : needs.first(allowed)) {
    std::optional<memory::Allocation> room = cache_.Allocate(bytes_of(need), node_);
    if (!room) break;
    batch.push_back({need, *std::move(room)});
  }
  for (const Need& need : needs.subspan(batch.size())) Forgo(need.chunk, Loss::Cause::kShed);
  if (batch.size() < needs.size()) {
    tally_.shortage = batch.size() < allowed ? Shortage::kPool : Shortage::kQuota;
    admission_.Withdraw();
  }
  return batch;
}

bool Writer::IsPurged(const Shelf& shelf) const {
  const auto stopped = cache_.stopped_before_.find(chain_.salt);
  return shelf.purged || (stopped != cache_.stopped_before_.end() && epoch_ < stopped->second);
}

void Writer::Forgo(uint32_t chunk, Loss::Cause cause) {
  const bool is_declined = cause == Loss::Cause::kDeclined;
  ++(is_declined ? tally_.skipped : tally_.shed);
  if (is_declined) ++cache_.declined_objects_;
  if (chain_.is_fetched) return;
  cache_.index_.losses().Add(shelves_[0].space.name_space, chain_.keys[chunk], cause);
}

bool Writer::NeedsCopy(uint32_t space, uint32_t chunk, Predicate has) {
  const Shelf& shelf = shelves_[space];
  if (UseIfPresent(shelf, chunk)) return false;
  if (!has(space, chunk)) {
    ++tally_.skipped;
  } else if (left_to_others_.contains({space, chunk})) {
    ++tally_.present;
  } else if (IsPurged(shelf)) {
    Forgo(chunk, Loss::Cause::kPurged);
  } else if (tally_.shed > 0) {  // What follows a dropped chunk could never be hit.
    Forgo(chunk, Loss::Cause::kShed);
  } else {
    return true;
  }
  return false;
}

bool Writer::UseIfPresent(const Shelf& shelf, uint32_t chunk) {
  Object* const object = shelf.purged ? nullptr : shelf.Find(chain_.keys[chunk]);
  if (object == nullptr) return false;
  if (object->provenance().stored_at < cache_.max_ages_.OldestOf(shelf.space.tenant)) {
    cache_.index_.Drop(*object, Loss::Cause::kExpired);
    return false;
  }
  cache_.index_.Pin(*object, now_);
  Settle(*object, chunk);
  ++tally_.present;
  return true;
}

Pins Writer::Publish(std::vector<Reservation> batch) {
  Pins gpu_only(&cache_);
  if (std::ranges::any_of(batch, &Reservation::gpu_only)) gpu_only.objects_.resize(batch.size());
  const absl::MutexLock lock(&cache_.mutex_);
  const uint32_t stored_before = tally_.stored;
  uint64_t taken = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    Reservation& room = batch[i];
    const uint32_t chunk = room.chunk;
    Shelf& shelf = shelves_[room.space];
    const uint64_t bytes = shelf.space.StoredBytes(room.coded);
    if (UseIfPresent(shelf, chunk)) continue;
    if (IsPurged(shelf) || !MakeRoomToPublish(shelf.tenant, bytes)) {
      Forgo(chunk, IsPurged(shelf) ? Loss::Cause::kPurged : Loss::Cause::kShed);
      continue;
    }
    const Key& parent = chunk == 0 ? chain_.parent : chain_.keys[chunk - 1];
    const Object::Origin origin{epoch_,
                                room.is_private,
                                room.coded,
                                room.gpu_only,
                                {room.stored_at.value_or(provenance_.stored_at), chain_.salt}};
    Object& object = cache_.index_.Insert(
        std::make_unique<Object>(shelf, chain_.keys[chunk], parent, chain_.position + chunk,
                                 std::move(room.bytes), origin),
        now_, kinds_[chunk]);
    if (room.gpu_only) {
      cache_.index_.Pin(object, now_);
      gpu_only.objects_[i] = &object;
    }
    Settle(object, chunk);
    ++tally_.stored;
    tally_.stored_bytes += shelf.space.object_bytes;
    taken += bytes;
  }
  if (!chain_.is_fetched)
    cache_.CountPublished(shelves_[0], tally_.stored - stored_before, taken, now_);
  return gpu_only;
}

bool Writer::MakeRoomToPublish(const Tenant& tenant, uint64_t bytes) {
  const bool within_quota = cache_.MakeRoomInQuota(tenant, bytes);
  if (within_quota && cache_.MakeRoomInIndex()) return true;
  tally_.shortage = within_quota ? Shortage::kIndex : Shortage::kQuota;
  return false;
}

void Writer::Settle(Object& object, uint32_t chunk) {
  const Space& space = object.shelf().space;
  const auto needs_chunk = [&](uint32_t point) {
    return FirstNeeded(space.reach, point) <= chunk && chunk < point;
  };
  if (space.reach && std::ranges::none_of(resume_points_, needs_chunk)) {
    cache_.index_.Unpin(object);  // Spare, so even this store may reuse its room.
    return;
  }
  cache_.index_.Keep(object);
  if (!space.reach) cache_.index_.Link(object);
  pins_.objects_.push_back(&object);
}

}  // namespace kvdepot::cache
