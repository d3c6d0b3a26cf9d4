#pragma once

#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>

#include <algorithm>

#include "common/hash.h"

namespace kvdepot::tiers {

// Keeps callers away from what has failed, for twice as long after each failure in a row.
// Thread-safe.
class Backoff {
 public:
  static constexpr absl::Duration kShortest = absl::Milliseconds(250);
  static constexpr absl::Duration kLongest = absl::Seconds(4);

  bool waiting() const {
    const absl::MutexLock lock(&mutex_);
    return absl::Now() < until_;
  }

  // Whether the last try failed.
  bool failing() const {
    const absl::MutexLock lock(&mutex_);
    return pause_ > absl::ZeroDuration();
  }

  // Returns false if another caller has just met the same fault.
  bool Fail(absl::Duration longest = kLongest) {
    const absl::MutexLock lock(&mutex_);
    if (absl::Now() < until_) return false;
    pause_ = std::clamp(2 * pause_, kShortest, longest);
    // Up to a quarter more, so that a fleet does not come back all at once.
    until_ = absl::Now() + pause_ + pause_ * RandomKey().front() / 1024;
    return true;
  }

  void Succeed() {
    const absl::MutexLock lock(&mutex_);
    if (absl::Now() >= until_) pause_ = absl::ZeroDuration();
  }

 private:
  mutable absl::Mutex mutex_;
  absl::Duration pause_ ABSL_GUARDED_BY(mutex_);
  absl::Time until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace kvdepot::tiers
