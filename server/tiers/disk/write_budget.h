#pragma once

#include <absl/time/time.h>

#include <algorithm>
#include <cstdint>

namespace kvdepot::tiers::disk {

// Spares a flash disk: a token bucket that holds an hour's share, and starts full. Once it is
// empty, new records wait until it has a tenth again, so that whole prompts get through instead of
// the first chunk of each. What has been hit does not wait. Not thread-safe.
class WriteBudget {
 public:
  // 0 is no limit.
  explicit WriteBudget(uint64_t bytes_per_day) : per_hour_(bytes_per_day / 24.0) {}

  bool Spend(uint64_t bytes, absl::Time now, bool was_hit = false) {
    if (per_hour_ == 0) return true;
    left_ =
        std::min(per_hour_, left_ + per_hour_ * std::max(absl::ToDoubleHours(now - last_), 0.0));
    last_ = now;
    refilling_ = left_ < bytes || (refilling_ && left_ < per_hour_ / 10);
    if (left_ < bytes || (refilling_ && !was_hit)) return false;
    left_ -= bytes;
    return true;
  }

 private:
  const double per_hour_;
  double left_ = per_hour_;
  bool refilling_ = false;
  absl::Time last_ = absl::UnixEpoch();
};

}  // namespace kvdepot::tiers::disk
