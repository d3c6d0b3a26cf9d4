#include "server/memory/allocator.h"

#include <utility>

namespace kvdepot::memory {

Allocation::Allocation(Allocation&& other) noexcept
    : owner_(other.owner_), extents_(std::move(other.extents_)) {
  other.extents_.clear();
}

Allocation& Allocation::operator=(Allocation&& other) noexcept {
  std::swap(owner_, other.owner_);
  extents_.swap(other.extents_);
  return *this;
}

Allocation::~Allocation() {
  if (!extents_.empty()) owner_->Free(extents_);
}

void Allocator::AddSegment(Extent segment, int node) {
  const absl::MutexLock lock(&mutex_);
  FreeList& list = free_by_node_[node];
  list.Add(segment);
  list_by_segment_.emplace(segment.data(), &list);
  capacity_ += segment.size();
}

std::optional<Allocation> Allocator::Allocate(size_t bytes, int node, bool use_any_hole) {
  size_t lacking = Aligned(bytes);
  Allocation allocation(this);
  const absl::MutexLock lock(&mutex_);
  const size_t free_bytes = capacity_ - used_bytes_;
  if (free_bytes < lacking) return std::nullopt;

  use_any_hole |= free_bytes - lacking >= capacity_ / 32 || used_bytes_ == 0;
  for (const bool on_node : {true, false}) {
    for (auto& [list_node, list] : free_by_node_) {
      while (lacking > 0 && (list_node == node) == on_node) {
        const std::optional<Extent> extent = list.Take(lacking, use_any_hole ? 0 : kShortExtent);
        if (!extent) break;
        allocation.extents_.push_back(*extent);
        used_bytes_ += extent->size();
        lacking -= extent->size();
      }
    }
  }
  if (lacking == 0) return allocation;
  FreeLocked(allocation.extents_);
  allocation.extents_.clear();
  return std::nullopt;
}

size_t Allocator::capacity() const {
  const absl::MutexLock lock(&mutex_);
  return capacity_;
}

size_t Allocator::used_bytes() const {
  const absl::MutexLock lock(&mutex_);
  return used_bytes_;
}

void Allocator::Free(std::span<const Extent> extents) {
  const absl::MutexLock lock(&mutex_);
  FreeLocked(extents);
}

void Allocator::FreeLocked(std::span<const Extent> extents) {
  for (const Extent& extent : extents) {
    std::prev(list_by_segment_.upper_bound(extent.data()))->second->Add(extent);
    used_bytes_ -= extent.size();
  }
}

}  // namespace kvdepot::memory
