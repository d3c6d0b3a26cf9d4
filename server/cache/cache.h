#pragma once

#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>

#include <functional>
#include <span>
#include <vector>

#include "server/cache/index.h"

namespace kvdepot::cache {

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
  std::span<const Object* const> objects() const { return objects_; }

 private:
  friend class Cache;
  friend class Writer;

  explicit Pins(Cache* cache) : cache_(cache) {}

  Cache* cache_ = nullptr;
  std::vector<Object*> objects_;
};

// Closes shelves when it is destroyed. The cache must outlive it.
class OpenShelves {
 public:
  explicit OpenShelves(Cache& cache) : cache_(cache) {}
  OpenShelves(const OpenShelves&) = delete;
  OpenShelves& operator=(const OpenShelves&) = delete;
  ~OpenShelves();

  Shelf& Add(Shelf& opened) { return *shelves_.emplace_back(&opened); }
  size_t size() const { return shelves_.size(); }
  Shelf& operator[](size_t i) const { return *shelves_[i]; }

 private:
  Cache& cache_;
  std::vector<Shelf*> shelves_;
};

// Finds and pins objects; a Writer adds them, and a Sweep goes over them. Thread-safe.
class Cache {
 public:
  struct Hit {
    uint32_t chunks = 0;
    uint32_t shared_chunks = 0;  // What would hit if no window or state were missing.
    std::vector<Pins> ranks;     // What each rank needs, and no more: by space, then by chunk.
  };
  struct Usage {
    uint64_t objects = 0;
    uint64_t bytes = 0;
    uint64_t held_bytes = 0;
  };
  struct TenantUsage {
    uint64_t bytes = 0;
    std::optional<uint64_t> quota_bytes;
  };
  struct Report {
    uint64_t objects = 0;
    uint64_t pinned_objects = 0;
    uint64_t evicted_objects = 0;
    uint64_t declined_objects = 0;
    std::map<std::string, TenantUsage> tenants;
  };

  struct Options {
    size_t max_objects = SIZE_MAX;
    Policy::Name policy = Policy::Name::kAdaptive;
    // Whether a full pool may decline a store that is worth less than all it holds. Not if there
    // are lower tiers, which get their objects through the pool.
    bool may_decline = true;
    std::function<Time()> clock = Uptime();  // It never goes back.
  };

  Cache(memory::Allocator& allocator, Options options)
      : allocator_(allocator),
        options_(std::move(options)),
        max_objects_(options_.max_objects),
        policy_(Policy::Create(options_.policy)) {}
  // Leaves its objects in a surviving pool.
  ~Cache();

  // The longest prefix of `keys` from which every space of every rank can resume. What lies
  // beyond `host_hit` chunks has just been fetched from a lower tier.
  Hit Lookup(std::span<const std::span<const Space>> ranks, std::span<const Key> keys,
             uint32_t host_hit = UINT32_MAX);

  // One entry for each key.
  Pins Pin(const Space& space, std::span<const Key> keys, absl::FunctionRef<bool(size_t)> needed);

  // Neither of these counts as a use. The second pins the objects of the first events, as many as
  // stay within `max_bytes` but at least one, and leaves out spare ones.
  std::vector<bool> Contents(const Space& space, std::span<const Key> keys) const;
  Pins Peek(std::span<const Event> events, uint64_t max_bytes);

  // Objects of the stores that begin from now on have at least the epoch that this returns.
  uint32_t NewEpoch() { return ++epoch_; }

  // From now on the tenant's stores evict its own objects to stay within `bytes`. So does this, as
  // far as they can go.
  void SetQuota(const std::string& tenant, std::optional<uint64_t> bytes);
  void SetMaxObjects(size_t max_objects);
  // Evicts what is beyond a quota, the pool's capacity or the limit on objects, as far as it can
  // go. Slow.
  void Trim();

  // It lives as long as this cache.
  GpuCache& AddGpuCache(memory::Extent memory);

  // The share of the pool that is in use.
  double fullness() const {
    return static_cast<double>(allocator_.used_bytes()) /
           static_cast<double>(std::max<uint64_t>(allocator_.capacity(), 1));
  }

  EventFeed& events() { return events_; }
  // Each object that is stored or hit, unless it is spare, at most once a minute.
  EventFeed& offers() { return offers_; }
  Report GetReport() const;
  std::map<Key, Usage> UsageByNamespace() const;

 private:
  friend class Admission;
  friend class OpenShelves;
  friend class Pins;
  friend class Restorer;
  friend class Sweep;
  friend class Writer;

  // For long work, between two steps under the lock. The lock is not fair: without a pause, the
  // work would take it again before any thread that is waiting for it had woken.
  static void LetOthersIn() { absl::SleepFor(absl::Microseconds(50)); }

  static std::function<Time()> Uptime();

  bool EvictOne(const EvictionOrder::Need& need = {}) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return index_.EvictOne(need, clock_);
  }
  // Whether new objects would have to evict some that are worth more.
  bool Declines(const Tenant& tenant, uint64_t bytes, const EvictionOrder::Newcomer& newcomer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These evict until there is room, or nothing more can go; but not for more than could ever fit.
  bool MakeRoomInQuota(const Tenant& tenant, uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool MakeRoomInIndex() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MakeRoomInPool(uint64_t bytes, int node) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<memory::Allocation> Allocate(uint64_t bytes, int node)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // One step of Trim. Returns whether there may be more to do.
  bool TrimSome() ABSL_LOCKS_EXCLUDED(mutex_);

  // Begins a use of the cache, and returns its time.
  Time Tick() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Tells the policy what share of the cache a store's new objects take.
  void CountPublished(const Shelf& shelf, uint64_t objects, uint64_t bytes, Time store_began)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  memory::Allocator& allocator_;
  const Options options_;
  EventFeed events_;
  EventFeed offers_;
  std::atomic<uint32_t> epoch_ = 0;

  mutable absl::Mutex mutex_;  // Taken before the feeds'.
  size_t max_objects_ ABSL_GUARDED_BY(mutex_);
  const std::unique_ptr<Policy> policy_ ABSL_PT_GUARDED_BY(mutex_);
  Index index_ ABSL_GUARDED_BY(mutex_){events_, offers_, *policy_, allocator_.catalog()};
  Time clock_ ABSL_GUARDED_BY(mutex_) = 0;  // Of the last use.
  uint64_t declined_objects_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::cache
