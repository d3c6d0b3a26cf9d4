#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/status/status.h>
#include <absl/time/time.h>

#include <atomic>
#include <memory>
#include <string>

#include "server/depot/insight/miss_reason.h"
#include "server/depot/insight/profile.h"

namespace kvdepot::depot {

// A run of chunks that missed for one reason.
struct Miss {
  MissReason reason = MissReason::kNeverSeen;
  uint32_t chunks = 0;
  uint32_t lost_at = 0;  // Seconds since 1970; 0 if that is not known, or does not apply.
};
using Misses = absl::InlinedVector<Miss, 2>;

// What one lookup asked and got. It has no tokens, and of the keys only the last.
struct LookupRecord {
  static constexpr size_t kLongestRequestId = 128;
  static constexpr int kNotLoaded = -1;

  uint32_t hit_chunks() const { return hits[0] + hits[1] + hits[2]; }

  std::string request_id;
  std::shared_ptr<const Profile> profile;
  std::shared_ptr<const Profile> other;  // For MissReason::kOtherIdentity.
  absl::Time time;
  absl::Duration duration;
  uint32_t first_chunk = 0;  // The engine held those before it.
  uint32_t chunks = 0;
  Key last_key{};
  ByHitTier hits{};
  Misses misses;  // They and the hits add up to `chunks`, unless this is a second try.
  bool second_try = false;
  double prefill_seconds = 0;  // What the engine would have spent on the hit.
  // The absl::StatusCode with which the first load of the hit ended, or the last that failed.
  mutable std::atomic<int> load_result = kNotLoaded;
};

}  // namespace kvdepot::depot
