#include "server/memory/allocator.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <utility>

namespace kvdepot::memory {

Allocation::Allocation(Allocation&& other) noexcept
    : owner_(other.owner_),
      extents_(std::move(other.extents_)),
      record_(other.record_),
      node_(other.node_) {
  other.extents_.clear();
}

Allocation& Allocation::operator=(Allocation&& other) noexcept {
  std::swap(owner_, other.owner_);
  extents_.swap(other.extents_);
  std::swap(record_, other.record_);
  std::swap(node_, other.node_);
  return *this;
}

Allocation::~Allocation() {
  if (extents_.empty()) return;
  if (record_ != Catalog::kNone) owner_->catalog_->Remove(record_);
  const absl::MutexLock lock(&owner_->mutex_);
  owner_->Free(extents_);
}

size_t Allocation::size() const {
  size_t bytes = 0;
  for (const Extent& extent : extents_) bytes += extent.size();
  return bytes;
}

void Allocation::CopyFrom(const Allocation& other) const {
  size_t offset = 0;
  for (const Extent& target : extents_) {
    auto next = target.begin();
    other.ForEachExtent(offset, target.size(),
                        [&](Extent source) { next = std::ranges::copy(source, next).out; });
    offset += target.size();
  }
}

bool Allocation::Label(std::string_view label) {
  const absl::MutexLock lock(&owner_->mutex_);
  const Catalog::Id labelled = owner_->Record(*this, label);
  if (labelled == Catalog::kNone) return false;
  owner_->catalog_->Remove(std::exchange(record_, labelled));
  return true;
}

void Allocation::SetHint(uint64_t hint) { owner_->catalog_->SetHint(record_, hint); }

void Allocation::Unlabel() { owner_->catalog_->Remove(std::exchange(record_, Catalog::kNone)); }

Catalog::Id Allocator::Record(const Allocation& allocation, std::string_view label) {
  Catalog::Places places;
  for (const Extent& extent : allocation.extents_) {
    const SegmentState& segment = SegmentAt(segments_, extent.data());
    places.push_back({segment.number,
                      static_cast<uint32_t>((extent.data() - segment.memory.data()) / kAlignment),
                      static_cast<uint32_t>(extent.size() / kAlignment)});
  }
  return catalog_->Add(places, label);
}

void Allocator::AddSegment(Extent memory, int node, uint32_t number, std::span<const Extent> used) {
  const absl::MutexLock lock(&mutex_);
  segments_.emplace(memory.data(), SegmentState{memory, number, node});
  start_by_number_[number] = memory.data();
  capacity_ += memory.size();
  used_bytes_ += memory.size();
  std::vector<Extent> gaps;
  std::byte* free_from = memory.data();
  for (const Extent& extent : used) {
    if (free_from < extent.data()) gaps.emplace_back(free_from, extent.data());
    free_from = extent.data() + extent.size();
  }
  const Extent rest = memory.subspan(free_from - memory.data());
  if (!rest.empty()) gaps.push_back(rest);
  Free(gaps);
}

Allocation Allocator::Adopt(Catalog::Id record, std::span<const Catalog::Place> places) {
  Allocation allocation(this);
  allocation.record_ = record;
  const absl::MutexLock lock(&mutex_);
  for (const auto& [number, start, length] : places) {
    const SegmentState& segment = segments_.at(start_by_number_.at(number));
    if (allocation.extents_.empty()) allocation.node_ = segment.node;
    allocation.extents_.push_back(segment.memory.subspan(start * kAlignment, length * kAlignment));
  }
  return allocation;
}

std::optional<Allocation> Allocator::Allocate(size_t bytes, int node, bool use_any_hole) {
  size_t lacking = Aligned(bytes);
  Allocation allocation(this);
  const absl::MutexLock lock(&mutex_);
  if (free_bytes_ < lacking) return std::nullopt;

  use_any_hole |= free_bytes_ - lacking >= capacity_ / 32 || free_bytes_ == capacity_;
  for (const bool on_node : {true, false}) {
    for (auto& [list_node, list] : free_by_node_) {
      while (lacking > 0 && (list_node == node) == on_node) {
        const std::optional<Extent> extent = list.Take(lacking, use_any_hole ? 0 : kShortExtent);
        if (!extent) break;
        if (allocation.extents_.empty()) allocation.node_ = list_node;
        allocation.extents_.push_back(*extent);
        free_bytes_ -= extent->size();
        used_bytes_ += extent->size();
        lacking -= extent->size();
      }
    }
  }
  if (lacking == 0 && catalog_ != nullptr) allocation.record_ = Record(allocation, "");
  if (lacking == 0 && (catalog_ == nullptr || allocation.record_ != Catalog::kNone)) {
    // No store overwrites the padding, so an erasure would miss what an earlier object left there.
    const size_t first = zeroing_ ? 0 : bytes;
    allocation.ForEachExtent(first, Aligned(bytes) - first,
                             [](Extent part) { std::ranges::fill(part, std::byte{0}); });
    return allocation;
  }
  Free(allocation.extents_);
  allocation.extents_.clear();
  return std::nullopt;
}

bool Allocator::ZeroFreeMemory() {
  constexpr size_t kAtOnce = 2 * kMiB;
  // Under the lock, so that no store finds the pool fuller than it is.
  const auto zero_some = [this](int node, std::byte*& cursor) {
    const absl::MutexLock lock(&mutex_);
    const std::optional<Extent> extent = free_by_node_[node].TakeFrom(cursor, kAtOnce);
    if (!extent) return false;
    std::ranges::fill(*extent, std::byte{0});
    cursor = extent->data() + extent->size();
    free_by_node_[node].Add(*extent);
    return true;
  };
  std::vector<int> nodes;
  {
    const absl::MutexLock lock(&mutex_);
    for (const auto& [node, list] : free_by_node_) nodes.push_back(node);
  }
  for (const int node : nodes) {
    for (std::byte* cursor = nullptr; zero_some(node, cursor);) {
      absl::SleepFor(absl::Microseconds(20));  // The lock is not fair.
    }
  }
  const absl::MutexLock lock(&mutex_);
  return std::ranges::none_of(
      segments_, [](const auto& each) { return each.second.bytes_to_drain.has_value(); });
}

void Allocator::Retire(uint32_t number) {
  const absl::MutexLock lock(&mutex_);
  SegmentState& segment = segments_.at(start_by_number_.at(number));
  const size_t free_bytes = free_by_node_[segment.node].TakeAll(segment.memory);
  segment.bytes_to_drain = segment.memory.size() - free_bytes;
  capacity_ -= segment.memory.size();
  free_bytes_ -= free_bytes;
}

bool Allocator::IsInRetiredSegment(const Allocation& allocation) const {
  const absl::MutexLock lock(&mutex_);
  for (const Extent& extent : allocation.extents_) {
    if (SegmentAt(segments_, extent.data()).bytes_to_drain) return true;
  }
  return false;
}

bool Allocator::IsDrained(uint32_t number) const {
  const absl::MutexLock lock(&mutex_);
  return segments_.at(start_by_number_.at(number)).bytes_to_drain == 0;
}

void Allocator::RemoveSegment(uint32_t number) {
  const absl::MutexLock lock(&mutex_);
  segments_.erase(start_by_number_.extract(number).mapped());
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
  for (const Extent& extent : extents) {
    SegmentState& segment = SegmentAt(segments_, extent.data());
    used_bytes_ -= extent.size();
    if (segment.bytes_to_drain) {
      *segment.bytes_to_drain -= extent.size();
    } else {
      free_by_node_[segment.node].Add(extent);
      free_bytes_ += extent.size();
    }
  }
}

}  // namespace kvdepot::memory
