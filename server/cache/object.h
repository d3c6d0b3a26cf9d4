// What the cache holds: objects, on the shelves of their spaces, which belong to tenants.

#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/provenance.h"
#include "kvdepot/key.h"
#include "kvdepot/layout.h"
#include "server/cache/object_table.h"
#include "server/cache/policy/policy.h"
#include "server/cache/prefix_match.h"
#include "server/memory/allocator.h"

namespace kvdepot::cache {

// The objects of one transfer group of one shard.
struct Space {
  Key id{};  // Covers all the rest, and the layout.
  Reach reach;
  uint64_t object_bytes = 0;
  uint64_t coded_bytes = 0;  // What a coded object takes instead; 0 if there can be none.
  std::string tenant;
  Key name_space{};
  uint32_t shard = 0;  // A rank, or for layers that are stored by head, a head.
  uint32_t group = 0;
  bool replicated = false;  // Several ranks of one instance may hold these bytes.
  std::shared_ptr<const Namespace> description;  // Only a surviving pool needs it.

  uint64_t StoredBytes(bool coded) const { return coded ? coded_bytes : object_bytes; }
  // Within which equal keys are one chunk to the eviction policy.
  uint64_t scope() const { return absl::HashOf(tenant, name_space); }
};

struct Shelf;

// The stored bytes of one chunk, transfer group and shard. They never change.
class Object {
 public:
  struct Origin {
    // These two decide whether it may be written to a lower tier.
    uint32_t epoch = 0;       // The cache's, when its store began.
    bool is_private = false;  // It came from this daemon's own disk, or from an earlier daemon.

    bool coded = false;
    bool gpu_only = false;
    Provenance provenance;
  };

  Object(Shelf& shelf, const Key& key, const Key& parent, uint32_t position,
         memory::Allocation bytes, Origin origin)
      : shelf_(shelf),
        key_(key),
        parent_(parent),
        bytes_(std::move(bytes)),
        position_(position),
        epoch_(origin.epoch),
        provenance_(origin.provenance),
        is_private_(origin.is_private),
        coded_(origin.coded),
        gpu_only_(origin.gpu_only) {}

  static void* operator new(size_t bytes);
  static void operator delete(void* object);

  const Shelf& shelf() const { return shelf_; }
  const Key& key() const { return key_; }
  const Key& parent() const { return parent_; }
  uint32_t position() const { return position_; }
  const memory::Allocation& bytes() const { return bytes_; }
  bool coded() const { return coded_; }
  uint64_t stored_bytes() const;
  uint32_t epoch() const { return epoch_; }
  bool is_private() const { return is_private_; }
  const Provenance& provenance() const { return provenance_; }
  // Whether a purge has taken it, alone or with its shelf. It may still be pinned.
  bool purged() const;
  // These four require the cache's lock.
  Time last_use() const { return last_use_; }
  bool was_hit() const { return was_hit_; }
  bool retained() const { return retained_; }
  bool held() const { return held_; }

  // Until its write-back has ended, its bytes are only in the cache of the GPU that stored it. That
  // end always comes.
  bool gpu_only() const { return gpu_only_; }
  void MarkWrittenBack() const { gpu_only_ = false; }

 private:
  friend class EvictionOrder;
  friend class GpuCache;
  friend class Index;

  Shelf& shelf_;
  const Key key_;
  const Key parent_;
  memory::Allocation bytes_;
  Time last_use_ = 0;
  uint32_t position_;  // Fixed once it is in the index.
  uint32_t pins_ = 0;
  uint32_t children_ = 0;
  const uint32_t epoch_;
  const Provenance provenance_;
  Kind kind_ = kUnknownKind;
  const bool is_private_;
  const bool coded_;
  mutable std::atomic<bool> gpu_only_;
  mutable std::atomic<bool> had_gpu_copy_ = false;
  std::atomic<bool> purged_ = false;
  uint8_t offered_in_ = 0;  // The round; 0 for never.
  bool holds_parent_ : 1 = false;
  bool spare_ : 1 = true;
  bool was_hit_ : 1 = false;
  bool held_ : 1 = false;      // By the operator.
  bool retained_ : 1 = false;  // By a hint.
  bool labelled_ : 1 = false;  // The catalog has it.
  bool unlisted_ : 1 = false;  // It has left the index, and goes with its last pin.
};

struct Tenant {
  std::optional<uint64_t> quota_bytes;
  uint64_t bytes = 0;
  size_t shelves = 0;
  uint64_t retained_bytes = 0;
  uint64_t retained_objects = 0;
};

// The objects of one space since it was last purged.
struct Shelf {
  Object* Find(const Key& key) const { return objects.Find(key); }
  // Finds keys[i], for a caller that goes through them in order: in a large index nearly all the
  // time is spent waiting for memory.
  Object* FindInOrder(std::span<const Key> keys, size_t i) const {
    constexpr size_t kAhead = 16;
    if (i + kAhead < keys.size()) objects.Prefetch(keys[i + kAhead]);
    return Find(keys[i]);
  }

  const Space space;
  Tenant& tenant;
  ObjectTable<Object> objects;
  // Of a replicated space: the instance and key of each object that a writer has undertaken to
  // copy.
  absl::flat_hash_set<std::pair<uint64_t, Key>> claims;
  // How many open writers mean to store a chain that ends with each key.
  absl::flat_hash_map<Key, uint32_t> coming_ends;
  // Chunks that have expired or been purged before their children: the position of each, and how
  // many of those are left. A new object of that key takes them over.
  absl::btree_map<Key, std::pair<uint32_t, uint32_t>> absent_parents;
  uint64_t bytes = 0;  // As stored.
  uint64_t held_bytes = 0;
  size_t users = 0;                  // Writers and sweeps, which keep it even while it is empty.
  std::atomic<bool> purged = false;  // Nobody finds it or adds to it any more.
  // In the catalog of a surviving pool, from its first object on.
  memory::Catalog::Id record = memory::Catalog::kNone;
  uint64_t serial = 0;
};

inline bool Object::purged() const { return purged_ || shelf_.purged; }
inline uint64_t Object::stored_bytes() const { return shelf_.space.StoredBytes(coded_); }

}  // namespace kvdepot::cache
