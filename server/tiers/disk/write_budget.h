#pragma once

#include <absl/time/time.h>

#include <algorithm>
#include <cstdint>

namespace kvdepot::tiers::disk {

// Spares a flash disk: a token bucket that holds an hour's share, and starts full.
// Not thread-safe.
class WriteBudget {
 public:
  // 0 is no limit.
  explicit WriteBudget(uint64_t bytes_per_day) : per_hour_(bytes_per_day / 24.0) {}

  bool Spend(uint64_t bytes, absl::Time now) {
    if (per_hour_ == 0) return true;
    left_ =
        std::min(per_hour_, left_ + per_hour_ * std::max(absl::ToDoubleHours(now - last_), 0.0));
    last_ = now;
    if (left_ < bytes) return false;
    left_ -= bytes;
    return true;
  }

 private:
  const double per_hour_;
  double left_ = per_hour_;
  absl::Time last_ = absl::UnixEpoch();
};

}  // namespace kvdepot::tiers::disk
