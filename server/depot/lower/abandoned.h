#pragma once

#include <array>
#include <cstdint>

namespace kvdepot::depot {

// Why a fetch brought less than the tiers had. docs/tiers.md explains each.
enum class Abandoned : uint8_t { kTooSlow, kTimeout, kNoRoom, kFailed, kBusy, kCancelled };
inline constexpr std::array kAbandonedNames = {"too_slow", "timeout", "no_room",
                                               "failed",   "busy",    "cancelled"};

struct AbandonedCount {
  uint64_t fetches = 0;
  uint64_t tokens = 0;  // That the tiers were known to have, and the host pool did not get.
};
using AbandonedCounts = std::array<AbandonedCount, kAbandonedNames.size()>;

}  // namespace kvdepot::depot
