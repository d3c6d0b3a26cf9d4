#include "server/cache/index.h"

namespace kvdepot::cache {

Shelf* Index::Find(const Key& space) const {
  const auto found = shelves_.find(space);
  return found == shelves_.end() ? nullptr : found->second.get();
}

Shelf& Index::Open(const Space& space) {
  std::unique_ptr<Shelf>& shelf = shelves_[space.id];
  if (!shelf) {
    shelf = std::make_unique<Shelf>(space, tenants_[space.tenant]);
    ++shelf->tenant.shelves;
    by_namespace_[space.name_space].push_back(shelf.get());
  }
  ++shelf->users;
  return *shelf;
}

void Index::Close(Shelf& shelf) {
  --shelf.users;
  DropIfUnused(shelf);
}

void Index::Purge(Shelf& shelf) {
  shelf.purged = true;
  purged_objects_ += shelf.objects.size();
  Forget(shelf);
  purged_.insert(std::move(shelves_.extract(shelf.space.id).mapped()));
  events_.Add(Event::Purged(shelf.space));
}

Object& Index::Insert(std::unique_ptr<Object> object, Time now, Kind kind) {
  object->last_use_ = now;
  object->kind_ = kind;
  object->pins_ = 1;
  ++pinned_objects_;
  ++objects_;
  Shelf& shelf = object->shelf_;
  shelf.bytes += object->stored_bytes();
  shelf.tenant.bytes += object->stored_bytes();
  CountRetained(*object, retentions_.Covers(shelf.space.name_space, object->key_));
  if (const auto absent = shelf.absent_parents.extract(object->key_)) {
    object->position_ = std::min(object->position_, absent.mapped().first);
    object->children_ = absent.mapped().second;
  }
  object->held_ |= IsPinnedKey(*object);
  if (object->held_) shelf.held_bytes += object->stored_bytes();
  events_.Add(Event::Kind::kStored, *object);
  Record(*object);
  return shelf.objects.Insert(std::move(object));
}

Shelf& Index::Reopen(const Space& space, uint64_t serial, memory::Catalog::Id record) {
  Shelf& shelf = Open(space);
  shelf.serial = serial;
  shelf.record = record;
  last_serial_ = std::max(last_serial_, serial);
  return shelf;
}

Object& Index::Reinsert(std::unique_ptr<Object> object, const ObjectHint& hint) {
  object->labelled_ = true;
  object->spare_ = hint.spare;
  object->held_ = hint.held;
  return Insert(std::move(object), hint.last_use, kUnknownKind);
}

void Index::Replace(Object& object, memory::Allocation bytes) {
  Shelf& shelf = object.shelf_;
  auto fresh = std::make_unique<Object>(
      shelf, object.key_, object.parent_, object.position_, std::move(bytes),
      Object::Origin{object.epoch_, object.is_private_, object.coded_, /*gpu_only=*/false,
                     object.provenance_});
  fresh->last_use_ = object.last_use_;
  fresh->children_ = object.children_;
  fresh->offered_in_ = object.offered_in_;
  fresh->kind_ = object.kind_;
  fresh->holds_parent_ = object.holds_parent_;
  fresh->spare_ = object.spare_;
  fresh->was_hit_ = object.was_hit_;
  fresh->held_ = object.held_;
  fresh->retained_ = object.retained_;
  Record(*fresh);
  if (IsEvictable(*fresh)) order_.Add(*fresh);

  KeepUnlisted(shelf.objects.Extract(object));
  shelf.objects.Insert(std::move(fresh));
}

void Index::KeepUnlisted(std::unique_ptr<Object> object) {
  if (object->labelled_) object->bytes_.Unlabel();
  object->unlisted_ = true;
  ++object->shelf_.users;
  unlisted_.insert(std::move(object));
}

void Index::Record(Object& object) {
  Shelf& shelf = object.shelf_;
  if (catalog_ == nullptr || shelf.purged || object.gpu_only()) return;
  if (shelf.record == memory::Catalog::kNone) {
    shelf.serial = ++last_serial_;
    shelf.record = catalog_->Add({}, SpaceLabel{shelf.serial, shelf.space}.Encode());
    if (shelf.record == memory::Catalog::kNone) return;
  }
  if (!object.labelled_) {
    const ObjectLabel label{
        shelf.serial,      object.key_, object.parent_, object.position_, object.coded_ ? 1U : 0U,
        object.provenance_};
    object.labelled_ = object.bytes_.Label(label.Encode());
  }
  object.bytes_.SetHint(ObjectHint{object.last_use_, object.held_, object.spare_}.Encode());
}

void Index::Forget(Shelf& shelf) {
  if (catalog_ != nullptr) catalog_->Remove(std::exchange(shelf.record, memory::Catalog::kNone));
}

void Index::Pin(Object& object, Time now) {
  if (IsEvictable(object)) order_.Remove(object);
  if (object.pins_++ == 0) ++pinned_objects_;
  object.last_use_ = std::max(object.last_use_, now);
}

void Index::Unpin(Object& object) {
  if (--object.pins_ == 0) --pinned_objects_;
  if (object.unlisted_) {
    if (object.pins_ > 0) return;
    Shelf& shelf = object.shelf_;
    ForgetGpuCopies(object);
    if (object.purged_) --purged_objects_;
    unlisted_.erase(unlisted_.find(&object));
    return Close(shelf);
  }
  if (IsEvictable(object)) order_.Add(object);
  Record(object);
  if (object.shelf_.purged) Discard(object);
}

void Index::SetHeld(Object& object, bool held) {
  if (object.held_ == held) return;
  if (IsEvictable(object)) order_.Remove(object);
  object.held_ = held;
  object.shelf_.held_bytes += held ? object.stored_bytes() : -object.stored_bytes();
  Record(object);
  if (IsEvictable(object)) order_.Add(object);
  if (held && !object.spare_) offers_.Add(Event::Kind::kStored, object);
}

Index::PinnedKeys Index::SetPinnedKeys(const Key& name_space, PinnedKeys keys) {
  PinnedKeys& own = pinned_keys_[name_space];
  PinnedKeys earlier = std::exchange(own, std::move(keys));
  if (!own) pinned_keys_.erase(name_space);
  return earlier;
}

bool Index::IsPinnedKey(const Object& object) const {
  if (pinned_keys_.empty()) return false;
  const auto keys = pinned_keys_.find(object.shelf_.space.name_space);
  return keys != pinned_keys_.end() && keys->second->contains(object.key_);
}

void Index::SetRetained(const Key& name_space, const Key& key, bool retained) {
  const auto shelves = by_namespace_.find(name_space);
  if (shelves == by_namespace_.end()) return;
  for (const Shelf* const shelf : shelves->second) {
    Object* const object = shelf->Find(key);
    if (object == nullptr) continue;
    if (IsEvictable(*object)) order_.Remove(*object);
    CountRetained(*object, retained);
    if (IsEvictable(*object)) order_.Add(*object);
    if (retained && !object->spare_ && !shelf->purged) offers_.Add(Event::Kind::kStored, *object);
  }
}

void Index::CountRetained(Object& object, bool retained) {
  if (object.retained_ == retained) return;
  object.retained_ = retained;
  Tenant& tenant = object.shelf_.tenant;
  if (retained) {
    tenant.retained_bytes += object.stored_bytes();
    if (tenant.retained_objects++ == 0) ++order_.retention_limit().tenants;
  } else {
    tenant.retained_bytes -= object.stored_bytes();
    if (--tenant.retained_objects == 0) --order_.retention_limit().tenants;
  }
}

void Index::Keep(Object& object, bool is_hit) {
  if (is_hit && !object.was_hit_) object.offered_in_ = 0;
  object.was_hit_ |= is_hit;
  object.spare_ = false;
  if (std::exchange(object.offered_in_, round_) != round_)
    offers_.Add(Event::Kind::kStored, object);
}

void Index::KeepWindowsAtEnd(const Key& name_space, std::span<const Key> keys) {
  const auto shelves = by_namespace_.find(name_space);
  if (shelves == by_namespace_.end()) return;
  for (const Shelf* const shelf : shelves->second) {
    if (!shelf->space.reach || shelf->purged) continue;
    for (const Key& key : keys.subspan(FirstNeeded(shelf->space.reach, keys.size()))) {
      Object* const object = shelf->Find(key);
      if (object == nullptr || !object->spare_) continue;
      Pin(*object, /*now=*/0);
      Keep(*object);
      Unpin(*object);
    }
  }
}

void Index::Link(Object& object) {
  if (object.holds_parent_ || object.position_ == 0) return;
  Object* const parent = object.shelf_.Find(object.parent_);
  if (parent == nullptr || parent->position_ >= object.position_) return;
  if (IsEvictable(*parent)) order_.Remove(*parent);
  ++parent->children_;
  object.holds_parent_ = true;
}

void Index::Discard(Object& object) {
  losses_.Add(object.shelf_.space.name_space, object.key_, Loss::Cause::kPurged);
  if (object.pins_ == 0) Erase(object);
}

void Index::Drop(Object& object, Loss::Cause cause) {
  if (object.shelf_.purged) return Discard(object);
  losses_.Add(object.shelf_.space.name_space, object.key_, cause);
  events_.Add(Event::Kind::kEvicted, object);
  if (cause == Loss::Cause::kPurged && object.pins_ > 0) {
    object.purged_ = true;
    ++purged_objects_;
  }
  Erase(object);
}

void Index::SetQuota(const std::string& tenant, std::optional<uint64_t> bytes) {
  const auto entry = tenants_.try_emplace(tenant).first;
  entry->second.quota_bytes = bytes;
  DropIfUnused(entry);
}

bool Index::EvictOne(const EvictionOrder::Need& need, Time now) {
  Object* const victim = order_.First(need, now);
  if (victim == nullptr) return false;
  const Space& space = victim->shelf_.space;
  absl::InlinedVector<Object*, 8> victims = {victim};
  for (const Shelf* const shelf : by_namespace_.at(space.name_space)) {
    if (shelf->space.shard == space.shard || shelf->space.group != space.group) continue;
    Object* const twin = shelf->Find(victim->key_);
    if (twin != nullptr && IsEvictable(*twin) && twin->spare_ == victim->spare_)
      victims.push_back(twin);
  }
  for (Object* const object : victims) Evict(*object);
  return true;
}

void Index::Evict(Object& victim) {
  if (!victim.shelf_.purged) ++evicted_objects_;
  Drop(victim, Loss::Cause::kEvicted);
}

void Index::Erase(Object& object) {
  Shelf& shelf = object.shelf_;
  if (IsEvictable(object)) order_.Remove(object);
  // On a purged shelf, its parent and its children have gone already or will be discarded too.
  if (shelf.purged) {
    --purged_objects_;
  } else {
    Unlink(object);
  }
  CountRetained(object, false);
  --objects_;
  shelf.bytes -= object.stored_bytes();
  shelf.tenant.bytes -= object.stored_bytes();
  if (object.held_) shelf.held_bytes -= object.stored_bytes();
  if (object.pins_ > 0) return KeepUnlisted(shelf.objects.Extract(object));
  ForgetGpuCopies(object);
  shelf.objects.Extract(object);
  DropIfUnused(shelf);
}

void Index::Unlink(const Object& object) {
  Shelf& shelf = object.shelf_;
  if (object.children_ > 0)
    shelf.absent_parents[object.key_] = {object.position_, object.children_};
  if (!object.holds_parent_) return;
  if (Object* const parent = shelf.Find(object.parent_)) {
    --parent->children_;
    if (IsEvictable(*parent)) order_.Add(*parent);
  } else if (--shelf.absent_parents.at(object.parent_).second == 0) {
    shelf.absent_parents.erase(object.parent_);
  }
}

void Index::ForgetGpuCopies(const Object& object) {
  if (!object.had_gpu_copy_) return;
  for (GpuCache& gpu_cache : gpu_caches_) gpu_cache.Forget(object);
}

void Index::DropIfUnused(Shelf& shelf) {
  if (shelf.users > 0 || !shelf.objects.empty()) return;
  Forget(shelf);
  const auto siblings = by_namespace_.find(shelf.space.name_space);
  std::erase(siblings->second, &shelf);
  if (siblings->second.empty()) by_namespace_.erase(siblings);
  const auto tenant = tenants_.find(shelf.space.tenant);
  if (shelf.purged) {
    purged_.erase(purged_.find(&shelf));
  } else {
    shelves_.erase(shelves_.find(shelf.space.id));
  }
  --tenant->second.shelves;
  DropIfUnused(tenant);
}

void Index::DropIfUnused(Tenants::iterator tenant) {
  if (tenant->second.shelves == 0 && !tenant->second.quota_bytes) tenants_.erase(tenant);
}

}  // namespace kvdepot::cache
