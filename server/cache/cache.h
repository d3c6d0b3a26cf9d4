#pragma once

#include <absl/synchronization/mutex.h>

#include <span>
#include <vector>

#include "server/cache/index.h"
#include "server/cache/prefix_match.h"

namespace kvdepot::cache {

// The objects of one transfer group of one shard.
struct Space {
  Key id{};
  Reach reach;
  uint64_t object_bytes = 0;
};

class Cache;

// Keeps objects from eviction while it lives. The cache must outlive it.
class Pins {
 public:
  Pins() = default;
  Pins(Pins&& other) noexcept = default;
  Pins& operator=(Pins&& other) noexcept;
  ~Pins();

  size_t size() const { return objects_.size(); }
  // Null where an object was not needed or not found.
  const Object* operator[](size_t i) const { return objects_[i]; }

 private:
  friend class Cache;
  friend class Writer;

  explicit Pins(Cache* cache) : cache_(cache) {}

  Cache* cache_ = nullptr;
  std::vector<Object*> objects_;
};

// Finds and pins objects; a Writer adds them. Thread-safe.
class Cache {
 public:
  struct Hit {
    uint32_t chunks = 0;
    std::vector<Pins> ranks;  // What each rank needs, and no more.
  };
  struct Report {
    uint64_t objects = 0;
    uint64_t pinned_objects = 0;
    uint64_t evicted_objects = 0;
  };

  explicit Cache(memory::Allocator& allocator) : allocator_(allocator) {}

  // The longest prefix of `keys` from which every space of every rank can resume.
  Hit Lookup(std::span<const std::span<const Space>> ranks, std::span<const Key> keys);

  // One entry for each key.
  Pins Pin(const Space& space, std::span<const Key> keys, absl::FunctionRef<bool(size_t)> needed);

  Report GetReport() const;

 private:
  friend class Pins;
  friend class Writer;

  // Both evict until there is room, or nothing more can go; but not for more than the pool holds.
  void MakeRoom(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<memory::Allocation> Allocate(uint64_t bytes, int node)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  memory::Allocator& allocator_;

  mutable absl::Mutex mutex_;
  Index index_ ABSL_GUARDED_BY(mutex_);
  uint64_t clock_ ABSL_GUARDED_BY(mutex_) = 0;  // Ticks once for each use of the cache.
  uint64_t evicted_objects_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::cache
