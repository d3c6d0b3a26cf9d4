#pragma once

#include <array>
#include <cstdint>

namespace kvdepot::depot {

// Why tokens of a lookup missed. docs/troubleshooting.md explains each.
enum class MissReason : uint8_t {
  kNeverSeen,
  kEvicted,
  kDeclined,
  kShed,
  kExpired,
  kPurged,
  kTierSlow,
  kTierDown,
  kRankAbsent,
  kWindowMissing,
  kOtherIdentity,
  kDrained,
};

inline constexpr std::array kMissReasonNames = {
    "never_seen", "evicted",   "declined",    "shed",           "expired",        "purged",
    "tier_slow",  "tier_down", "rank_absent", "window_missing", "other_identity", "drained"};

// Where hit tokens came from, nearest first.
inline constexpr std::array kHitTierNames = {"host", "disk", "cluster"};
using ByHitTier = std::array<uint32_t, kHitTierNames.size()>;

}  // namespace kvdepot::depot
