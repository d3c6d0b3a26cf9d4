#include "server/memory/allocator.h"

#include <utility>

namespace kvdepot::memory {

Allocation::Allocation(Allocation&& other) noexcept
    : owner_(other.owner_), extents_(std::move(other.extents_)), record_(other.record_) {
  other.extents_.clear();
}

Allocation& Allocation::operator=(Allocation&& other) noexcept {
  std::swap(owner_, other.owner_);
  extents_.swap(other.extents_);
  std::swap(record_, other.record_);
  return *this;
}

Allocation::~Allocation() {
  if (extents_.empty()) return;
  if (record_ != Catalog::kNone) owner_->catalog_->Remove(record_);
  owner_->Free(extents_);
}

size_t Allocation::size() const {
  size_t bytes = 0;
  for (const Extent& extent : extents_) bytes += extent.size();
  return bytes;
}

bool Allocation::Label(std::string_view label) {
  const Catalog::Id labelled = owner_->Record(*this, label);
  if (labelled == Catalog::kNone) return false;
  owner_->catalog_->Remove(std::exchange(record_, labelled));
  return true;
}

void Allocation::SetHint(uint64_t hint) { owner_->catalog_->SetHint(record_, hint); }

void Allocator::KeepRecordsIn(Catalog& catalog, std::span<const Extent> segments) {
  catalog_ = &catalog;
  segments_ = segments;
}

Catalog::Id Allocator::Record(const Allocation& allocation, std::string_view label) {
  Catalog::Places places;
  for (const Extent& extent : allocation.extents_) {
    const auto segment = std::ranges::upper_bound(segments_, extent.data(), {}, &Extent::data) - 1;
    places.push_back({static_cast<uint32_t>(segment - segments_.begin()),
                      static_cast<uint32_t>((extent.data() - segment->data()) / kAlignment),
                      static_cast<uint32_t>(extent.size() / kAlignment)});
  }
  return catalog_->Add(places, label);
}

void Allocator::AddSegment(Extent segment, int node, std::span<const Extent> used) {
  const absl::MutexLock lock(&mutex_);
  FreeList& list = free_by_node_[node];
  list_by_segment_.emplace(segment.data(), &list);
  capacity_ += segment.size();
  std::byte* free_from = segment.data();
  for (const Extent& extent : used) {
    if (free_from < extent.data()) list.Add({free_from, extent.data()});
    free_from = extent.data() + extent.size();
    used_bytes_ += extent.size();
  }
  const Extent rest = segment.subspan(free_from - segment.data());
  if (!rest.empty()) list.Add(rest);
}

Allocation Allocator::Adopt(Catalog::Id record, std::span<const Catalog::Place> places) {
  Allocation allocation(this);
  allocation.record_ = record;
  for (const auto& [segment, start, length] : places) {
    allocation.extents_.push_back(
        segments_[segment].subspan(start * kAlignment, length * kAlignment));
  }
  return allocation;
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
  if (lacking == 0 && catalog_ != nullptr) allocation.record_ = Record(allocation, "");
  if (lacking == 0 && (catalog_ == nullptr || allocation.record_ != Catalog::kNone)) {
    return allocation;
  }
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
