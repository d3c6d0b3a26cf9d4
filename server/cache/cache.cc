#include "server/cache/cache.h"

#include <absl/cleanup/cleanup.h>

#include <chrono>

#include "common/limits.h"

namespace kvdepot::cache {
namespace {

constexpr size_t kEvictionsAtOnce = 512;

}  // namespace

Pins& Pins::operator=(Pins&& other) noexcept {
  std::swap(cache_, other.cache_);
  objects_.swap(other.objects_);
  return *this;
}

Pins::~Pins() {
  if (objects_.empty()) return;
  const absl::MutexLock lock(&cache_->mutex_);
  for (Object* object : objects_) {
    if (object != nullptr) cache_->index_.Unpin(*object);
  }
}

OpenShelves::~OpenShelves() {
  const absl::MutexLock lock(&cache_.mutex_);
  for (Shelf* shelf : shelves_) cache_.index_.Close(*shelf);
}

Cache::~Cache() {
  if (memory::Catalog* const catalog = allocator_.catalog()) catalog->Freeze();
}

Cache::Hit Cache::Lookup(std::span<const std::span<const Space>> ranks, std::span<const Key> keys,
                         const Context& context) {
  std::vector<const Shelf*> shelves;
  std::vector<Reach> reaches;
  const absl::MutexLock lock(&mutex_);
  for (const std::span<const Space> rank : ranks) {
    for (const Space& space : rank) {
      shelves.push_back(index_.Find(space.id));
      reaches.push_back(space.reach);
    }
  }

  Hit hit;
  // The leading objects of each space without a window. It asks about those in order.
  std::vector<std::vector<Object*>> found(shelves.size());
  const uint32_t oldest = shelves.empty() ? 0 : max_ages_.OldestOf(ranks[0][0].tenant);
  const auto has = [&](size_t space, uint32_t chunk) {
    const Shelf* const shelf = shelves[space];
    if (shelf == nullptr) return false;
    if (reaches[space]) return Unexpired(shelf->Find(keys[chunk]), oldest) != nullptr;
    return found[space].emplace_back(Unexpired(shelf->FindInOrder(keys, chunk), oldest)) != nullptr;
  };
  hit.chunks = LongestHit(reaches, keys.size(), has);
  if (context.wants_lengths) hit.lengths = ResumableLengths(reaches, hit.chunks, has);
  hit.shared_chunks = hit.chunks;
  size_t held = 0;
  for (size_t space = 0; space < shelves.size(); ++space) {
    if (reaches[space]) continue;
    // Each was asked only as far as those before it reach, so the last has the least.
    hit.shared_chunks = std::ranges::find(found[space], nullptr) - found[space].begin();
    held = shelves[space] == nullptr ? 0 : shelves[space]->objects.size();
  }
  Tick();
  std::vector<Kind> own_kinds;
  std::vector<Kind>& kinds = context.kinds != nullptr ? *context.kinds : own_kinds;
  if (!shelves.empty() && !context.is_repeat) {
    const Policy::Found cached{hit.chunks, std::min(hit.shared_chunks, context.host_hit), held,
                               context.session};
    kinds = policy_->OnLookup(ranks[0][0].scope(), keys, cached, clock_);
  }
  size_t number = 0;
  for (const std::span<const Space> rank : ranks) {
    Pins& pins = hit.ranks.emplace_back(Pins(this));
    for (const Space& space : rank) {
      for (uint32_t chunk = FirstNeeded(space.reach, hit.chunks); chunk < hit.chunks; ++chunk) {
        Object& object = space.reach ? *shelves[number]->Find(keys[chunk]) : *found[number][chunk];
        index_.Pin(object, clock_);
        index_.Keep(object, /*is_hit=*/true);
        if (chunk < kinds.size()) Index::SetKind(object, kinds[chunk]);
        if (!space.reach) index_.Link(object);  // It may have been stored before its parent.
        pins.objects_.push_back(&object);
      }
      ++number;
    }
  }
  return hit;
}

Pins Cache::Pin(const Space& space, std::span<const Key> keys,
                absl::FunctionRef<bool(size_t)> needed) {
  Pins pins(this);
  pins.objects_.resize(keys.size());
  const absl::MutexLock lock(&mutex_);
  Tick();
  const Shelf* const shelf = index_.Find(space.id);
  for (size_t chunk = 0; shelf != nullptr && chunk < keys.size(); ++chunk) {
    Object* const object = needed(chunk) ? FindUnexpired(shelf, keys[chunk]) : nullptr;
    if (object == nullptr) continue;
    index_.Pin(*object, clock_);
    index_.Keep(*object);
    pins.objects_[chunk] = object;
  }
  return pins;
}

uint32_t Cache::CachedChunks(std::span<const Space> spaces, std::span<const Key> keys) const {
  if (spaces.empty()) return 0;
  std::vector<const Shelf*> shelves;
  std::vector<Reach> reaches;
  const absl::MutexLock lock(&mutex_);
  for (const Space& space : spaces) {
    shelves.push_back(index_.Find(space.id));
    reaches.push_back(space.reach);
  }
  const uint32_t oldest = max_ages_.OldestOf(spaces.front().tenant);
  return LongestHit(reaches, keys.size(), [&](size_t space, uint32_t chunk) {
    const Shelf* const shelf = shelves[space];
    return shelf != nullptr && Unexpired(shelf->FindInOrder(keys, chunk), oldest) != nullptr;
  });
}

std::vector<bool> Cache::Contents(const Space& space, std::span<const Key> keys) const {
  std::vector<bool> cached(keys.size());
  const absl::MutexLock lock(&mutex_);
  const Shelf* const shelf = index_.Find(space.id);
  const uint32_t oldest = max_ages_.OldestOf(space.tenant);
  for (size_t i = 0; shelf != nullptr && i < keys.size(); ++i)
    cached[i] = Unexpired(shelf->Find(keys[i]), oldest) != nullptr;
  return cached;
}

Pins Cache::Peek(std::span<const Event> events, uint64_t max_bytes) {
  Pins pins(this);
  uint64_t bytes = 0;
  const absl::MutexLock lock(&mutex_);
  for (const Event& event : events) {
    Object* object = FindUnexpired(index_.Find(event.space), event.key);
    if (object != nullptr && Index::IsSpare(*object)) object = nullptr;
    if (object != nullptr) {
      if (bytes > 0 && bytes + object->stored_bytes() > max_bytes) break;
      bytes += object->stored_bytes();
      index_.Pin(*object, /*now=*/0);
    }
    pins.objects_.push_back(object);
  }
  return pins;
}

std::optional<Cache::Gap> Cache::GapAt(std::span<const Space> spaces,
                                       std::span<const Key> keys) const {
  const auto full = std::ranges::find(spaces, Reach(), &Space::reach);
  const Space& space = full != spaces.end() ? *full : spaces.front();
  const absl::MutexLock lock(&mutex_);
  const Shelf* const shelf = index_.Find(space.id);
  const auto listed = [&](const Key& key) { return shelf != nullptr ? shelf->Find(key) : nullptr; };

  const Losses& losses = index_.losses();
  std::optional<Loss> loss = losses.Find(space.name_space, keys.front());
  if (const Object* const object = listed(keys.front());
      object != nullptr && FindUnexpired(shelf, keys.front()) == nullptr) {
    const auto age = static_cast<uint32_t>(absl::ToInt64Seconds(max_ages_.Of(space.tenant)));
    loss = {Loss::Cause::kExpired, object->provenance().stored_at + age};
  }
  if (!loss) return std::nullopt;
  // Tails are lost first, and so forgotten first.
  const auto is_known = [&](const Key& key) {
    return losses.Find(space.name_space, key) || listed(key) != nullptr;
  };
  const auto end = std::ranges::partition_point(keys.subspan(1), is_known);
  return Gap{static_cast<uint32_t>(std::to_address(end) - keys.data()), *loss};
}

void Cache::NoteShed(const Key& name_space, std::span<const Key> keys) {
  const absl::MutexLock lock(&mutex_);
  for (const Key& key : keys) index_.losses().Add(name_space, key, Loss::Cause::kShed);
}

std::vector<Key> Cache::PrefixOf(const Key& name_space, const Key& last) const {
  std::vector<Key> longest;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [id, shelf] : index_.shelves()) {
    if (shelf->space.name_space != name_space) continue;
    std::vector<Key> keys;
    for (const Object* object = shelf->Find(last); object != nullptr && keys.size() < limits::kKeys;
         object = shelf->Find(object->parent())) {
      keys.push_back(object->key());
    }
    if (keys.size() > longest.size()) longest.assign(keys.rbegin(), keys.rend());
  }
  return longest;
}

void Cache::StopWritersOf(uint32_t salt) {
  const absl::MutexLock lock(&mutex_);
  if (writer_epochs_.empty()) stopped_before_.clear();
  stopped_before_[salt] = NewEpoch();
}

void Cache::SetMaxAges(MaxAges ages) {
  const absl::MutexLock lock(&mutex_);
  max_ages_ = std::move(ages);
}

MaxAges Cache::max_ages() const {
  const absl::MutexLock lock(&mutex_);
  return max_ages_;
}

uint32_t Cache::OldestOf(const std::string& tenant) const {
  const absl::MutexLock lock(&mutex_);
  return max_ages_.OldestOf(tenant);
}

void Cache::SetPinnedKeys(const Key& name_space, Index::PinnedKeys keys) {
  Index::PinnedKeys earlier;  // A large set is slow to free, so that is done without the lock.
  const absl::MutexLock lock(&mutex_);
  earlier = index_.SetPinnedKeys(name_space, std::move(keys));
}

absl::Status Cache::EraseUnusedMemory(absl::FunctionRef<bool()> go_on) {
  const auto await = [&](absl::FunctionRef<bool()> is_done) {
    for (; go_on(); absl::SleepFor(absl::Milliseconds(10))) {
      const absl::MutexLock lock(&mutex_);
      if (is_done()) return true;
    }
    return false;
  };
  // A reservation that is never filled keeps what its memory held before. So later ones get zeros,
  // and earlier ones must have ended.
  allocator_.SetZeroing(true);
  const absl::Cleanup end = [this] { allocator_.SetZeroing(false); };
  const uint32_t epoch = NewEpoch();
  if (!await([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
        return !index_.has_purged_objects() &&
               (writer_epochs_.empty() || *writer_epochs_.begin() >= epoch);
      })) {
    return absl::CancelledError("the erasure was cut short; the next start takes it up");
  }
  if (allocator_.ZeroFreeMemory()) return absl::OkStatus();
  return absl::AbortedError(
      "the host pool has not finished shrinking; run `kvdepot resize`, and then erase again");
}

void Cache::Retain(const Retentions::Hint& hint, std::chrono::milliseconds time) {
  const absl::MutexLock lock(&mutex_);
  index_.retentions().Add(hint, Tick() + std::chrono::nanoseconds(time).count());
  index_.KeepWindowsAtEnd(hint.name_space, hint.keys);
}

void Cache::EndRetention(const Key& id) {
  const absl::MutexLock lock(&mutex_);
  index_.retentions().Remove(id);
}

void Cache::ExpireRetentions() {
  const auto expire_some = [this] {
    const absl::MutexLock lock(&mutex_);
    return index_.retentions().Expire(options_.clock());
  };
  while (expire_some()) LetOthersIn();
}

void Cache::SetQuota(const std::string& tenant, std::optional<uint64_t> bytes) {
  {
    const absl::MutexLock lock(&mutex_);
    index_.SetQuota(tenant, bytes);
  }
  Trim();
}

void Cache::SetMaxObjects(size_t max_objects) {
  const absl::MutexLock lock(&mutex_);
  max_objects_ = max_objects;
}

void Cache::Trim() {
  while (TrimSome()) LetOthersIn();
}

bool Cache::TrimSome() {
  size_t evicted = 0;
  const absl::MutexLock lock(&mutex_);
  // A tenant with a quota stays in the index when its last object goes.
  for (const auto& [name, tenant] : index_.tenants()) {
    while (tenant.bytes > tenant.quota_bytes.value_or(UINT64_MAX) && EvictOne({&tenant})) {
      if (++evicted == kEvictionsAtOnce) return true;
    }
  }
  while ((index_.objects() > max_objects_ || allocator_.used_bytes() > allocator_.capacity()) &&
         EvictOne()) {
    if (++evicted == kEvictionsAtOnce) return true;
  }
  return false;
}

GpuCache& Cache::AddGpuCache(memory::Extent memory) {
  const absl::MutexLock lock(&mutex_);
  return index_.AddGpuCache(memory);
}

Cache::Report Cache::GetReport() const {
  const absl::MutexLock lock(&mutex_);
  Report report{index_.objects(),  index_.pinned_objects(),    index_.evicted_objects(),
                declined_objects_, index_.retentions().size(), index_.retentions().dropped()};
  for (const auto& [name, tenant] : index_.tenants()) {
    report.retained_bytes += tenant.retained_bytes;
    report.tenants[name] = {tenant.bytes, tenant.quota_bytes};
  }
  return report;
}

std::map<Key, Cache::Usage> Cache::UsageByNamespace() const {
  std::map<Key, Usage> usages;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [id, shelf] : index_.shelves()) {
    Usage& usage = usages[shelf->space.name_space];
    usage.objects += shelf->objects.size();
    usage.bytes += shelf->bytes;
    usage.held_bytes += shelf->held_bytes;
  }
  return usages;
}

bool Cache::Declines(const Tenant& tenant, uint64_t bytes,
                     const EvictionOrder::Newcomer& newcomer) {
  const bool at_quota = tenant.bytes + bytes > tenant.quota_bytes.value_or(UINT64_MAX);
  const bool is_full =
      allocator_.used_bytes() + bytes > allocator_.capacity() || index_.objects() >= max_objects_;
  return (at_quota || is_full) &&
         index_.order().Declines({at_quota ? &tenant : nullptr}, newcomer, clock_);
}

bool Cache::MakeRoomInQuota(const Tenant& tenant, uint64_t bytes) {
  const uint64_t quota = tenant.quota_bytes.value_or(UINT64_MAX);
  if (bytes > quota) return false;
  // A tenant that is far beyond its quota is left to Trim, which lets others in.
  const uint64_t least = tenant.bytes - std::min(tenant.bytes, 2 * bytes);
  while (tenant.bytes > quota - bytes) {
    if (tenant.bytes < least || !EvictOne({&tenant})) return false;
  }
  return true;
}

bool Cache::MakeRoomInIndex() { return index_.objects() < max_objects_ || EvictOne(); }

void Cache::MakeRoomInPool(uint64_t bytes, int node) {
  const uint64_t capacity = allocator_.capacity();
  if (bytes > capacity) return;
  // What a pool that has shrunk holds beyond its capacity is left to Trim.
  const uint64_t goal = std::max(capacity, allocator_.used_bytes()) - bytes;
  while (allocator_.used_bytes() > goal && EvictOne({.node = node})) {
  }
}

std::optional<memory::Allocation> Cache::Allocate(uint64_t bytes, int node) {
  if (bytes > allocator_.capacity()) return std::nullopt;
  for (size_t evicted = 0;; ++evicted) {
    // Small objects may have to go by the million before they leave a long hole.
    std::optional<memory::Allocation> allocation =
        allocator_.Allocate(bytes, node, /*use_any_hole=*/evicted >= kEvictionsAtOnce);
    if (allocation || !EvictOne({.node = node})) return allocation;
  }
}

std::function<Time()> Cache::Uptime() {
  return [start = std::chrono::steady_clock::now()] {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  };
}

Time Cache::Tick() {
  clock_ = std::max(clock_ + 1, options_.clock());
  index_.SetRound(std::chrono::nanoseconds(clock_) / std::chrono::minutes(1));
  index_.order().retention_limit().pool_bytes = allocator_.capacity();
  index_.order().retention_limit().pool_objects = max_objects_;
  index_.retentions().Expire(clock_);
  return clock_;
}

void Cache::CountPublished(const Shelf& shelf, uint64_t objects, uint64_t bytes, Time store_began) {
  if (objects == 0) return;
  const auto share = [](uint64_t part, uint64_t whole) {
    return static_cast<double>(part) / static_cast<double>(std::max<uint64_t>(whole, 1));
  };
  const double of_pool =
      std::max(share(bytes, allocator_.capacity()), share(objects, max_objects_));
  const double of_quota = share(bytes, shelf.tenant.quota_bytes.value_or(UINT64_MAX));
  policy_->OnPublish(shelf.space.scope(), {of_pool, std::max(of_pool, of_quota)}, store_began);
}

}  // namespace kvdepot::cache
