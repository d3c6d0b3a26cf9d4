#pragma once

#include <functional>
#include <vector>

#include "server/cache/cache.h"

namespace kvdepot::cache {

// Goes over the objects of some spaces, one shard at a time, so that workers' calls get through in
// between. This is how an operator changes the cache. Objects that are stored meanwhile may be
// left out. Not thread-safe.
class Sweep {
 public:
  using Filter = std::function<bool(const Space&)>;
  using ObjectFilter = std::function<bool(const Object&)>;  // Called under the cache's lock.
  enum class Action {
    kList,
    kPin,        // Holds the objects of the pinned keys from eviction, and no others.
    kMove,       // Moves the objects that are in retired segments, as far as there is room.
    kPurge,      // They are out of sight once it is constructed; stores under way add nothing more.
    kPurgeSome,  // Those that the second filter selects.
    kExpire,
  };

  Sweep(Cache& cache, const Filter& filter, Action action, ObjectFilter selects = nullptr);
  // Does what is left of the work, if that is to pin or to purge.
  ~Sweep();

  bool done() const { return shelf_ == shelves_.size(); }
  // Requires that it is not done. For a list, returns the events that stored the objects.
  std::vector<Event> Step();

  // An estimate until it is done, since workers go on storing and evicting.
  uint64_t total_objects() const {
    return done() ? swept_objects_ : std::max(total_objects_, swept_objects_);
  }
  uint64_t swept_objects() const { return swept_objects_; }
  uint64_t swept_bytes() const { return swept_bytes_; }

 private:
  // Takes over a pin of the object.
  void Move(Object& object);

  Cache& cache_;
  const Action action_;
  const ObjectFilter selects_;  // Null for all.
  OpenShelves shelves_;
  size_t shelf_ = 0;
  ObjectTable<Object>::Cursor cursor_ = 0;
  uint64_t total_objects_ = 0;
  bool has_begun_ = false;
  uint64_t swept_objects_ = 0;
  uint64_t swept_bytes_ = 0;
};

}  // namespace kvdepot::cache
