#pragma once

#include <absl/synchronization/mutex.h>

#include "server/tiers/tier.h"

namespace kvdepot::tiers {

// Counts what a tier does, and logs its failures, though not in floods. Thread-safe.
class Meter {
 public:
  explicit Meter(std::string name) : report_{.name = std::move(name)} {}

  void CountRead(uint64_t bytes);
  void CountWritten(uint64_t bytes);
  void CountDropped(uint64_t records);
  void CountLateCall();
  void CountFailure(const absl::Status& error);

  // With only the name, the counts and the last error.
  Tier::Report GetReport() const;

 private:
  mutable absl::Mutex mutex_;
  Tier::Report report_ ABSL_GUARDED_BY(mutex_);
  absl::Time quiet_until_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace kvdepot::tiers
