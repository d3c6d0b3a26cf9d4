#pragma once

#include <absl/container/btree_set.h>
#include <absl/container/flat_hash_set.h>

#include <bit>
#include <memory>

#include "kvdepot/key.h"
#include "server/memory/allocator.h"

namespace kvdepot::cache {

struct ObjectId {
  Key space;  // Covers the tenant, namespace, layout, group and shard.
  Key key;

  bool operator==(const ObjectId&) const = default;
};

// The stored bytes of one chunk, transfer group and shard. They never change.
class Object {
 public:
  Object(const ObjectId& id, const Key& parent, uint32_t position, memory::Allocation bytes)
      : id_(id), parent_(parent), bytes_(std::move(bytes)), position_(position) {}

  const Key& parent() const { return parent_; }
  uint32_t position() const { return position_; }
  const memory::Allocation& bytes() const { return bytes_; }

 private:
  friend class Index;

  const ObjectId id_;
  const Key parent_;
  const memory::Allocation bytes_;
  uint64_t last_use_ = 0;
  const uint32_t position_;
  uint32_t pins_ = 0;
  uint32_t children_ = 0;
  bool holds_parent_ = false;
  bool spare_ = true;
};

// The cached objects, and the order in which they go. Not thread-safe.
//
// Invariants:
// - An object is in `evictable_` if, and only if, it has no pin and no child. So a chain goes tail
//   first, and eviction never walks past an object that must stay.
// - A child's position is above its parent's, so links form no cycle.
// - Spare objects go before all others; within each class, the least recently used.
class Index {
 public:
  Object* Find(const ObjectId& id) const;

  // Requires that the id is new. The object starts spare, and with one pin.
  Object& Insert(std::unique_ptr<Object> object, uint64_t now);

  // Counts as a use at time `now`.
  void Pin(Object& object, uint64_t now);
  void Unpin(Object& object);

  // These two require that the object is pinned.
  static void Keep(Object& object) { object.spare_ = false; }
  // Makes the object's parent, if it is cached, outlive it.
  void Link(Object& object);

  // Returns false if nothing can go.
  bool EvictOne();

  size_t objects() const { return objects_.size(); }
  size_t pinned_objects() const { return pinned_objects_; }

 private:
  // Lets the table hold objects and be searched by id.
  struct ById {
    using is_transparent = void;

    static const ObjectId& IdOf(const ObjectId& id) { return id; }
    static const ObjectId& IdOf(const std::unique_ptr<Object>& object) { return object->id_; }

    size_t operator()(const auto& item) const {
      const auto words = std::bit_cast<std::array<uint64_t, 4>>(IdOf(item));
      return absl::HashOf(words[0], words[2], words[3]);
    }
    bool operator()(const auto& a, const auto& b) const { return IdOf(a) == IdOf(b); }
  };
  struct GoesFirst {
    bool operator()(const Object* a, const Object* b) const;
  };

  static bool IsEvictable(const Object& object) {
    return object.pins_ == 0 && object.children_ == 0;
  }

  absl::flat_hash_set<std::unique_ptr<Object>, ById, ById> objects_;
  absl::btree_set<Object*, GoesFirst> evictable_;
  size_t pinned_objects_ = 0;
};

}  // namespace kvdepot::cache
