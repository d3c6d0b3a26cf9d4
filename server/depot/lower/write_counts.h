#pragma once

#include <array>
#include <cstdint>

namespace kvdepot::depot {

// What became of an object that was offered to a tier. docs/tiers.md explains each.
enum class Fate : uint8_t {
  kWritten,
  kPresent,
  kEvicted,
  kNoHead,
  kQueueFull,
  kOverBudget,
  kNoRoom,
  kPurged,
  kLocalOnly,
  kFailed,
};

struct DropReason {
  Fate fate;
  const char* name;
};
inline constexpr std::array<DropReason, 8> kDropReasons = {{{Fate::kEvicted, "evicted"},
                                                            {Fate::kNoHead, "no_head"},
                                                            {Fate::kQueueFull, "queue_full"},
                                                            {Fate::kOverBudget, "over_budget"},
                                                            {Fate::kNoRoom, "no_room"},
                                                            {Fate::kPurged, "purged"},
                                                            {Fate::kLocalOnly, "local_only"},
                                                            {Fate::kFailed, "failed"}}};

// In objects. `offered` equals `queued` plus the counts of all fates.
struct WriteCounts {
  uint64_t& operator[](Fate fate) { return by_fate.at(static_cast<size_t>(fate)); }
  uint64_t operator[](Fate fate) const { return by_fate.at(static_cast<size_t>(fate)); }

  uint64_t offered = 0;
  uint64_t queued = 0;
  std::array<uint64_t, 2 + kDropReasons.size()> by_fate{};
};

}  // namespace kvdepot::depot
