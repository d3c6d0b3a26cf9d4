#pragma once

#include <absl/container/flat_hash_set.h>

#include <bit>
#include <deque>
#include <memory>
#include <vector>

#include "kvdepot/key.h"

namespace kvdepot::cache {

// Owns objects, and finds them by their key(). No call takes longer as the table grows.
//
// It is sharded by extendible hashing. A shard holds one range of hashes, and splits into halves
// when it is full, so a rehash never moves more than one shard. Not thread-safe.
template <typename T>
class ObjectTable {
 public:
  // A place in the order of hashes. It stays valid whatever is inserted or erased.
  using Cursor = uint64_t;
  static constexpr Cursor kEnd = Cursor{1} << 32;

  ObjectTable() = default;
  ObjectTable(const ObjectTable&) = delete;
  ObjectTable& operator=(const ObjectTable&) = delete;

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // Null if there is none.
  T* Find(const Key& key) const {
    const Set& objects = ShardAt(PlaceOf(key)).objects;
    const auto found = objects.find(key);
    return found == objects.end() ? nullptr : found->get();
  }
  void Prefetch(const Key& key) const { ShardAt(PlaceOf(key)).objects.prefetch(key); }

  // Requires that the key is new.
  T& Insert(std::unique_ptr<T> object) {
    const Cursor place = PlaceOf(object->key());
    if (ShardAt(place).objects.size() >= kLargestShard) Split(place);
    ++size_;
    return **ShardAt(place).objects.insert(std::move(object)).first;
  }

  // Requires that the object is in the table.
  std::unique_ptr<T> Extract(const T& object) {
    Set& objects = ShardAt(PlaceOf(object.key())).objects;
    std::unique_ptr<T> extracted = std::move(objects.extract(objects.find(object.key())).value());
    if (objects.size() <= objects.capacity() / 16) objects.rehash(0);
    --size_;
    return extracted;
  }

  // Returns the objects of one shard, and moves the cursor past them. Going from 0 to kEnd gives
  // each object that was in the table all along exactly once.
  std::vector<T*> Next(Cursor& cursor) const {
    const Shard& shard = ShardAt(cursor);
    cursor += shard.width;
    std::vector<T*> objects;
    objects.reserve(shard.objects.size());
    for (const std::unique_ptr<T>& object : shard.objects) objects.push_back(object.get());
    return objects;
  }

 private:
  static constexpr size_t kLargestShard = 256 * 7 / 8 - 1;  // It just fills 256 slots.

  struct ByKey {
    using is_transparent = void;

    static const Key& KeyOf(const Key& key) { return key; }
    static const Key& KeyOf(const std::unique_ptr<T>& object) { return object->key(); }

    size_t operator()(const auto& item) const {
      const auto words = std::bit_cast<std::array<uint64_t, 2>>(KeyOf(item));
      return absl::HashOf(words[0], words[1]);
    }
    bool operator()(const auto& a, const auto& b) const { return KeyOf(a) == KeyOf(b); }
  };
  using Set = absl::flat_hash_set<std::unique_ptr<T>, ByKey, ByKey>;

  struct Shard {
    Set objects;
    Cursor width = kEnd;  // Of its range, which starts at a multiple of it. A power of two.
  };

  // A set uses the low bits of the hash.
  static Cursor PlaceOf(const Key& key) { return ByKey()(key) >> 32; }

  size_t EntryOf(Cursor place) const { return place * directory_.size() / kEnd; }
  Shard& ShardAt(Cursor place) const { return *directory_[EntryOf(place)]; }

  void Split(Cursor place) {
    Shard& lower = ShardAt(place);
    if (lower.width * directory_.size() == kEnd) DoubleDirectory();
    const Cursor start = place - place % lower.width;
    lower.width /= 2;
    const Cursor middle = start + lower.width;
    Shard* const upper = &shards_.emplace_back(Set(kLargestShard), lower.width);
    std::fill(directory_.begin() + EntryOf(middle),
              directory_.begin() + EntryOf(middle + lower.width), upper);
    for (Set all = std::exchange(lower.objects, Set(kLargestShard));
         const std::unique_ptr<T>& object : all) {
      // The old set is only destroyed from here on, so its elements may be moved.
      ShardAt(PlaceOf(object->key()))
          .objects.insert(std::move(const_cast<std::unique_ptr<T>&>(object)));
    }
  }

  void DoubleDirectory() {
    std::vector<Shard*> doubled(2 * directory_.size());
    for (size_t i = 0; i < doubled.size(); ++i) doubled[i] = directory_[i / 2];
    directory_ = std::move(doubled);
  }

  std::deque<Shard> shards_ = std::deque<Shard>(1);
  // For each of a power of two of equal ranges, the shard that covers it.
  std::vector<Shard*> directory_ = {&shards_.front()};
  size_t size_ = 0;
};

}  // namespace kvdepot::cache
