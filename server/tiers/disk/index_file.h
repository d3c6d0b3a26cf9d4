// The index on disk: a ring of slots, each empty or with the entry of one complete record.

#pragma once

#include <deque>

#include "server/tiers/disk/catalog.h"
#include "server/tiers/disk/folder.h"

namespace kvdepot::tiers::disk {

// All sound entries, in the order of their slots.
absl::StatusOr<std::deque<Listing>> ReadIndex(const Folder& folder);

struct IndexChange {
  uint32_t slot = 0;
  std::array<std::byte, sizeof(IndexEntry)> bytes{};  // Zeros empty the slot.
};

IndexChange Listed(const Record& record, const Listing& listing);

absl::Status ChangeIndex(const Folder& folder, std::span<const IndexChange> changes);

}  // namespace kvdepot::tiers::disk
