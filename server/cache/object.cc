#include "server/cache/object.h"

#include <absl/base/config.h>
#include <absl/synchronization/mutex.h>

#include <memory_resource>

namespace kvdepot::cache {
namespace {

// After a purge has freed millions of objects, glibc's malloc takes tens of milliseconds to sort
// them, and it does so under the cache's lock. So they come from slabs, which are never returned.
struct Slabs {
  static Slabs& Get() {
    static auto* const kSlabs = new Slabs;
    return *kSlabs;
  }

  absl::Mutex mutex;
#ifdef ABSL_HAVE_ADDRESS_SANITIZER  // It would not see a use after free within a slab.
  std::pmr::memory_resource& memory = *std::pmr::new_delete_resource();
#else
  std::pmr::unsynchronized_pool_resource memory{{.max_blocks_per_chunk = 65536}};
#endif
};

}  // namespace

void* Object::operator new(size_t bytes) {
  Slabs& slabs = Slabs::Get();
  const absl::MutexLock lock(&slabs.mutex);
  return slabs.memory.allocate(bytes, alignof(Object));
}

void Object::operator delete(void* object) {
  Slabs& slabs = Slabs::Get();
  const absl::MutexLock lock(&slabs.mutex);
  slabs.memory.deallocate(object, sizeof(Object), alignof(Object));
}

}  // namespace kvdepot::cache
