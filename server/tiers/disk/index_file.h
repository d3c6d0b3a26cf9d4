// The index on disk: an array of slots, each empty or with the entry of one complete record.

#pragma once

#include <deque>

#include "server/tiers/disk/catalog.h"
#include "server/tiers/disk/folder.h"

namespace kvdepot::tiers::disk {

// All sound entries, in the order of their slots.
absl::Status ForEachEntry(const Folder& folder,
                          absl::FunctionRef<void(const IndexEntry&, uint32_t slot)> take);
absl::StatusOr<std::deque<Listing>> ReadIndex(const Folder& folder);

struct IndexChange {
  uint32_t slot = 0;
  std::array<std::byte, sizeof(IndexEntry)> bytes{};  // Zeros empty the slot.
};

IndexChange Listed(const Record& record, const Listing& listing);

absl::Status ChangeIndex(const Folder& folder, std::span<const IndexChange> changes);
absl::Status ClearInIndex(const Folder& folder, const Clearance& clearance);

}  // namespace kvdepot::tiers::disk
