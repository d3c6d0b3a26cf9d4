#include "server/cache/gpu_cache.h"

namespace kvdepot::cache {

GpuCache::GpuCache(memory::Extent memory) : capacity_(memory.size()) { free_.Add(memory); }

GpuCache::Copy GpuCache::Find(const Object& object, Sequence sequence) {
  const absl::MutexLock lock(&mutex_);
  const auto found = by_object_.find(&object);
  if (found == by_object_.end()) return nullptr;
  Entry& entry = *found->second;
  entries_.splice(entries_.end(), entries_, found->second);
  entry.last_sequence = std::max(entry.last_sequence, sequence);
  read_bytes_ += object.stored_bytes();
  return entry.copy;
}

GpuCache::Copy GpuCache::Reserve(uint64_t bytes, Sequence sequence) {
  if (bytes > capacity_) return nullptr;
  const absl::MutexLock lock(&mutex_);
  while (true) {
    if (Copy copy = Allocate(bytes)) return copy;
    if (entries_.empty()) return nullptr;
    const Entry& oldest = entries_.front();
    if (oldest.last_sequence >= sequence || oldest.copy.use_count() > 1) return nullptr;
    by_object_.erase(oldest.object);
    entries_.pop_front();
  }
}

GpuCache::Copy GpuCache::Allocate(uint64_t bytes) {
  const absl::MutexLock lock(&free_mutex_);
  const std::optional<memory::Extent> extent =
      free_.Take(memory::Allocator::Aligned(bytes), /*least_bytes=*/SIZE_MAX);
  if (!extent) return nullptr;
  used_bytes_ += extent->size();
  return {extent->data(), [this, whole = *extent](std::byte* /*start*/) {
            const absl::MutexLock freeing(&free_mutex_);
            free_.Add(whole);
            used_bytes_ -= whole.size();
          }};
}

void GpuCache::Insert(const Object& object, Copy copy, Sequence sequence) {
  const absl::MutexLock lock(&mutex_);
  const auto [place, is_new] = by_object_.try_emplace(&object);
  if (!is_new) return;
  place->second = entries_.insert(entries_.end(), {&object, std::move(copy), sequence});
  object.had_gpu_copy_ = true;
}

void GpuCache::Forget(const Object& object) {
  const absl::MutexLock lock(&mutex_);
  if (const auto node = by_object_.extract(&object)) entries_.erase(node.mapped());
}

GpuCache::Report GpuCache::GetReport() const { return {capacity_, used_bytes_, read_bytes_}; }

}  // namespace kvdepot::cache
