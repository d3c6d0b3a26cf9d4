#pragma once

#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include <optional>

namespace kvdepot::depot {

// Measures how fast a tier is read: the bytes of its recent reads, over the time during which any
// of them was running. Thread-safe.
class ReadRate {
 public:
  // Around each read.
  void Begin(absl::Time now);
  void End(uint64_t bytes, absl::Time now);

  // Bytes a second. Unset if too little has been read lately, so that a tier which was once found
  // too slow is tried again.
  std::optional<double> Current(absl::Time now) const;
  // The last that was current; 0 if there has been none.
  double last() const;

 private:
  bool IsStale(absl::Time now) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool HasEnough() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time counted_until_ ABSL_GUARDED_BY(mutex_);
  double bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  double seconds_ ABSL_GUARDED_BY(mutex_) = 0;
  double last_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::depot
