#include "server/memory/free_list.h"

#include <algorithm>

namespace kvdepot::memory {

void FreeList::Add(Extent extent) {
  if (const auto after = by_address_.find(extent.data() + extent.size());
      after != by_address_.end()) {
    extent = {extent.data(), extent.size() + after->second};
    Erase({after->first, after->second});
  }
  if (auto before = by_address_.lower_bound(extent.data()); before != by_address_.begin()) {
    --before;
    if (before->first + before->second == extent.data()) {
      extent = {before->first, before->second + extent.size()};
      Erase({before->first, before->second});
    }
  }
  Insert(extent);
}

std::optional<Extent> FreeList::Take(size_t bytes, size_t least_bytes) {
  if (by_size_.empty()) return std::nullopt;
  auto fit = by_size_.lower_bound({bytes, nullptr});
  if (fit == by_size_.end()) {
    --fit;
    if (fit->first < least_bytes) return std::nullopt;
  }

  const Extent whole(fit->second, fit->first);
  Erase(whole);
  if (whole.size() <= bytes) return whole;
  Insert(whole.subspan(bytes));
  return whole.first(bytes);
}

size_t FreeList::TakeAll(Extent range) {
  size_t bytes = 0;
  auto next = by_address_.lower_bound(range.data());
  while (next != by_address_.end() && next->first < range.data() + range.size()) {
    bytes += next->second;
    by_size_.erase({next->second, next->first});
    next = by_address_.erase(next);
  }
  return bytes;
}

std::optional<Extent> FreeList::TakeFrom(std::byte* address, size_t bytes) {
  auto next = by_address_.upper_bound(address);
  if (next != by_address_.begin() && std::prev(next)->first + std::prev(next)->second > address) {
    --next;
  }
  if (next == by_address_.end()) return std::nullopt;

  const Extent whole(next->first, next->second);
  const size_t skipped = std::max(address, whole.data()) - whole.data();
  const Extent taken = whole.subspan(skipped, std::min(bytes, whole.size() - skipped));
  Erase(whole);
  if (skipped > 0) Insert(whole.first(skipped));
  if (skipped + taken.size() < whole.size()) Insert(whole.subspan(skipped + taken.size()));
  return taken;
}

void FreeList::Insert(Extent extent) {
  by_address_.emplace(extent.data(), extent.size());
  by_size_.emplace(extent.size(), extent.data());
}

void FreeList::Erase(Extent extent) {
  by_address_.erase(extent.data());
  by_size_.erase({extent.size(), extent.data()});
}

}  // namespace kvdepot::memory
