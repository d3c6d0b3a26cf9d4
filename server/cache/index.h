#pragma once

#include <absl/container/flat_hash_map.h>

#include <list>
#include <map>

#include "server/cache/event_feed.h"
#include "server/cache/eviction_order.h"
#include "server/cache/gpu_cache.h"
#include "server/cache/labels.h"
#include "server/cache/losses.h"
#include "server/cache/retentions.h"

namespace kvdepot::cache {

// The cached objects, and which of them may go. Not thread-safe.
//
// Invariants:
// - An object is in `order_` if, and only if, it has no pin, no hold and no child. So a chain goes
//   tail first, and eviction never walks past an object that must stay.
// - A child's position is above its parent's, so links form no cycle.
// - A shelf lives while it has an object or a user; a tenant, while it has a shelf or a quota.
// - An object is marked as retained if, and only if, a retention covers its key.
// - A linked child is counted by its parent, or else in its shelf's `absent_parents`.
// - A catalog has no object before its bytes are in the host pool, and no purged shelf.
class Index {
 public:
  using Shelves = absl::flat_hash_map<Key, std::unique_ptr<Shelf>>;
  using Tenants = std::map<std::string, Tenant>;
  using PinnedKeys = std::shared_ptr<const absl::flat_hash_set<Key>>;

  // `catalog` is null unless the pool outlives the daemon.
  Index(EventFeed& events, EventFeed& offers, const Policy& policy, memory::Catalog* catalog,
        size_t remembered_losses)
      : events_(events),
        offers_(offers),
        catalog_(catalog),
        order_(policy),
        losses_(remembered_losses) {}

  // Null if the space has no shelf.
  Shelf* Find(const Key& space) const;
  // Makes the space's shelf if need be, and keeps it until it is closed.
  Shelf& Open(const Space& space);
  void Close(Shelf& shelf);
  // Takes an open shelf out of sight. Its objects stay until they are discarded or unpinned.
  void Purge(Shelf& shelf);

  // Requires that the key is new, and the shelf not purged. The object starts spare, with one pin.
  Object& Insert(std::unique_ptr<Object> object, Time now, Kind kind);

  // Like Open and Insert, for what the catalog has already.
  Shelf& Reopen(const Space& space, uint64_t serial, memory::Catalog::Id record);
  Object& Reinsert(std::unique_ptr<Object> object, const ObjectHint& hint);

  // Puts an equal object with these bytes in the place of one that is pinned and written back.
  // Those who have pinned the old one go on reading it.
  void Replace(Object& object, memory::Allocation bytes);

  // Counts as a use at time `now`.
  void Pin(Object& object, Time now);
  void Unpin(Object& object);
  // The operator's pin, of which an object has at most one.
  void SetHeld(Object& object, bool held);
  // Objects of these keys are held as they are inserted. Null for none. Returns the earlier keys.
  PinnedKeys SetPinnedKeys(const Key& name_space, PinnedKeys keys);
  bool IsPinnedKey(const Object& object) const;

  // These three require that the object is pinned.
  // Marks it as not spare, and offers it to the lower tiers, once in each round and at its first
  // hit.
  void Keep(Object& object, bool is_hit = false);
  static void SetKind(Object& object, Kind kind) { object.kind_ = kind; }
  // Makes the object's parent, if it is cached, outlive it.
  void Link(Object& object);

  static bool IsSpare(const Object& object) { return object.spare_; }
  void SetRound(uint64_t round) { round_ = round % UINT8_MAX + 1; }

  // Returns false if nothing can go. The other ranks' objects of the chunk go with it, since they
  // could not be hit without it.
  bool EvictOne(const EvictionOrder::Need& need, Time now);
  EvictionOrder& order() { return order_; }
  // Frees an object of a purged shelf, unless it is pinned.
  void Discard(Object& object);
  // Takes an object out of the index, whatever keeps it from eviction. Those who have pinned it go
  // on reading it.
  void Drop(Object& object, Loss::Cause cause);
  Losses& losses() { return losses_; }
  const Losses& losses() const { return losses_; }
  // Whether something that was purged still takes memory.
  bool has_purged_objects() const { return purged_objects_ > 0; }

  // Keeps what windows and recurrent states need in order to resume after the last key.
  void KeepWindowsAtEnd(const Key& name_space, std::span<const Key> keys);

  Retentions& retentions() { return retentions_; }
  const Retentions& retentions() const { return retentions_; }

  void SetQuota(const std::string& tenant, std::optional<uint64_t> bytes);

  // An object that leaves the index leaves these too.
  GpuCache& AddGpuCache(memory::Extent memory) { return gpu_caches_.emplace_back(memory); }

  const Shelves& shelves() const { return shelves_; }  // But not the purged ones.
  const Tenants& tenants() const { return tenants_; }
  size_t objects() const { return objects_; }
  size_t pinned_objects() const { return pinned_objects_; }
  uint64_t evicted_objects() const { return evicted_objects_; }

 private:
  static bool IsEvictable(const Object& object) {
    return object.pins_ == 0 && object.children_ == 0 && !object.held_;
  }

  // Brings the catalog up to date, if there is one.
  void Record(Object& object);
  void Forget(Shelf& shelf);

  // Marks a chunk's objects in all ranks and groups, and offers newly retained ones to the tiers.
  void SetRetained(const Key& name_space, const Key& key, bool retained);
  // Requires that the object is not in `order_`.
  void CountRetained(Object& object, bool retained);

  void Evict(Object& victim);
  // Frees the object, now or with its last pin.
  void Erase(Object& object);
  void Unlink(const Object& object);
  // For a pinned object that has left its shelf's table.
  void KeepUnlisted(std::unique_ptr<Object> object);
  void ForgetGpuCopies(const Object& object);
  void DropIfUnused(Shelf& shelf);
  void DropIfUnused(Tenants::iterator tenant);

  EventFeed& events_;
  EventFeed& offers_;
  memory::Catalog* const catalog_;
  uint64_t last_serial_ = 0;
  uint8_t round_ = 1;
  std::list<GpuCache> gpu_caches_;
  Tenants tenants_;
  Shelves shelves_;
  absl::flat_hash_set<std::unique_ptr<Shelf>> purged_;
  absl::flat_hash_map<Key, std::vector<Shelf*>> by_namespace_;  // Purged ones too.
  absl::flat_hash_set<std::unique_ptr<Object>> unlisted_;
  absl::flat_hash_map<Key, PinnedKeys> pinned_keys_;  // By namespace.
  EvictionOrder order_;
  Losses losses_;
  Retentions retentions_{std::bind_front(&Index::SetRetained, this)};
  size_t objects_ = 0;
  size_t pinned_objects_ = 0;
  size_t purged_objects_ = 0;
  uint64_t evicted_objects_ = 0;
};

}  // namespace kvdepot::cache
