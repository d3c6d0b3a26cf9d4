#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <atomic>
#include <list>
#include <memory>

#include "server/cache/object.h"
#include "server/memory/free_list.h"

namespace kvdepot::cache {

// Copies of the host pool's most recently used objects, in one GPU's memory. Every copy has its
// object, and goes with it. Never touches the memory. Thread-safe.
class GpuCache {
 public:
  // The start of one contiguous copy, whose memory is not reused while this lives. The cache must
  // outlive it.
  using Copy = std::shared_ptr<std::byte>;
  // Numbers the loads and stores in the order in which they start.
  using Sequence = uint64_t;

  struct Report {
    uint64_t capacity_bytes = 0;
    uint64_t used_bytes = 0;
    uint64_t read_bytes = 0;
  };

  explicit GpuCache(memory::Extent memory);

  Sequence NextSequence() { return ++last_sequence_; }

  // Null if it has none. Requires that the object is pinned.
  Copy Find(const Object& object, Sequence sequence);

  // Null if no room can be made. A transfer evicts nothing that has been used since it began, so a
  // prompt that is larger than the cache keeps its head there.
  Copy Reserve(uint64_t bytes, Sequence sequence);
  // Requires that the copy has been filled, and that the object is pinned.
  void Insert(const Object& object, Copy copy, Sequence sequence);

  void Forget(const Object& object);

  Report GetReport() const;

 private:
  struct Entry {
    const Object* object;
    Copy copy;
    Sequence last_sequence;
  };

  Copy Allocate(uint64_t bytes);

  const uint64_t capacity_;
  std::atomic<Sequence> last_sequence_ = 0;
  std::atomic<uint64_t> used_bytes_ = 0;
  std::atomic<uint64_t> read_bytes_ = 0;

  absl::Mutex free_mutex_;
  memory::FreeList free_ ABSL_GUARDED_BY(free_mutex_);

  absl::Mutex mutex_;                                 // Taken before the free list's.
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);  // The least recently used first.
  absl::flat_hash_map<const Object*, std::list<Entry>::iterator> by_object_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::cache
