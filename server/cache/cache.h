#pragma once

#include <absl/container/btree_map.h>
#include <absl/container/btree_set.h>
#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>

#include <functional>
#include <span>
#include <vector>

#include "server/cache/index.h"
#include "server/cache/max_ages.h"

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
    uint32_t shared_chunks = 0;     // What would hit if no window or state were missing.
    std::vector<Pins> ranks;        // What each rank needs, and no more: by space, then by chunk.
    std::vector<uint32_t> lengths;  // If they are wanted: all from which it can resume.
  };
  // The leading chunks of a miss that an engine is known to have stored, or tried to.
  struct Gap {
    uint32_t chunks = 0;
    Loss loss;  // Of the first.
  };

  // What else is known of a lookup.
  struct Context {
    uint32_t host_hit = UINT32_MAX;  // The chunks beyond it have just come from a lower tier.
    uint64_t session = 0;            // A hash of the conversation's name; 0 if it has none.
    bool wants_lengths = false;
    // For ranks that each look one request up. The first lookup tells the policy of it, and leaves
    // the kinds of its chunks here for the others, which are repeats.
    std::vector<Kind>* kinds = nullptr;
    bool is_repeat = false;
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
    uint64_t retentions = 0;
    uint64_t dropped_retentions = 0;
    uint64_t retained_bytes = 0;
    std::map<std::string, TenantUsage> tenants;
  };

  struct Options {
    size_t max_objects = SIZE_MAX;
    Policy::Name policy = Policy::Name::kAdaptive;
    // Whether a full pool may decline a store that is worth less than all it holds. Not if there
    // are lower tiers, which get their objects through the pool.
    bool may_decline = true;
    size_t remembered_losses = 0;            // For GapAt.
    std::function<Time()> clock = Uptime();  // It never goes back.
  };

  Cache(memory::Allocator& allocator, Options options)
      : allocator_(allocator),
        options_(std::move(options)),
        max_objects_(options_.max_objects),
        policy_(Policy::Create(options_.policy)) {}
  // Leaves its objects in a surviving pool.
  ~Cache();

  // The longest prefix of `keys` from which every space of every rank can resume.
  Hit Lookup(std::span<const std::span<const Space>> ranks, std::span<const Key> keys,
             const Context& context);
  Hit Lookup(std::span<const std::span<const Space>> ranks, std::span<const Key> keys) {
    return Lookup(ranks, keys, Context());
  }

  // One entry for each key.
  Pins Pin(const Space& space, std::span<const Key> keys, absl::FunctionRef<bool(size_t)> needed);

  // None of these counts as a use. The first is what a lookup would hit. The last pins the objects
  // of the first events, as many as stay within `max_bytes` but at least one, and leaves out spare
  // ones.
  uint32_t CachedChunks(std::span<const Space> spaces, std::span<const Key> keys) const;
  std::vector<bool> Contents(const Space& space, std::span<const Key> keys) const;
  Pins Peek(std::span<const Event> events, uint64_t max_bytes);

  // Why the first key is missing from one of the spaces without a window, or else from the first
  // space. Unset if that is not known.
  std::optional<Gap> GapAt(std::span<const Space> spaces, std::span<const Key> keys) const;
  // For a store that was refused as a whole.
  void NoteShed(const Key& name_space, std::span<const Key> keys);
  // The keys that lead up to `last`, as far back as the host pool has them in one of the spaces.
  std::vector<Key> PrefixOf(const Key& name_space, const Key& last) const;

  // Makes the hint's chunks the last to be evicted, for this long or until the retention is ended.
  void Retain(const Retentions::Hint& hint, std::chrono::milliseconds time);
  void EndRetention(const Key& id);
  // Every use of the cache ends some of the retentions that have expired. This ends all.
  void ExpireRetentions();

  // Objects of the stores that begin from now on have at least the epoch that this returns.
  uint32_t NewEpoch() { return ++epoch_; }
  // The stores and fetches of this salt that have begun add nothing more.
  void StopWritersOf(uint32_t salt);

  // Older objects no longer hit. A Sweep frees them.
  void SetMaxAges(MaxAges ages);
  MaxAges max_ages() const;
  uint32_t OldestOf(const std::string& tenant) const;

  // Objects of these keys are held from eviction as they are stored or fetched, and by a Sweep.
  void SetPinnedKeys(const Key& name_space, Index::PinnedKeys keys);

  // Overwrites all of the pool that holds no cached object, once the leases and transfers that use
  // purged ones have ended. Gives up once `go_on` returns false. Slow.
  absl::Status EraseUnusedMemory(absl::FunctionRef<bool()> go_on);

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
  // Each object that is stored or hit, at most once a minute, or newly retained. None is spare.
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

  // These two give null for an object that has expired. The object and the shelf may be null.
  static Object* Unexpired(Object* object, uint32_t oldest) {
    return object != nullptr && object->provenance().stored_at >= oldest ? object : nullptr;
  }
  Object* FindUnexpired(const Shelf* shelf, const Key& key) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    if (shelf == nullptr) return nullptr;
    return Unexpired(shelf->Find(key), max_ages_.OldestOf(shelf->space.tenant));
  }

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
  Index index_ ABSL_GUARDED_BY(mutex_){events_, offers_, *policy_, allocator_.catalog(),
                                       options_.remembered_losses};
  Time clock_ ABSL_GUARDED_BY(mutex_) = 0;  // Of the last use.
  uint64_t declined_objects_ ABSL_GUARDED_BY(mutex_) = 0;
  MaxAges max_ages_ ABSL_GUARDED_BY(mutex_);
  absl::btree_multiset<uint32_t> writer_epochs_ ABSL_GUARDED_BY(mutex_);  // Of the open writers.
  // For each purged salt: writers of earlier epochs are stopped.
  absl::btree_map<uint32_t, uint32_t> stopped_before_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::cache
