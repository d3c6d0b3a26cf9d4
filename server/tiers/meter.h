#pragma once

#include <absl/synchronization/mutex.h>

#include "server/tiers/tier.h"

namespace kvdepot::tiers {

// Counts what a tier does, and logs its failures, though not in floods. Thread-safe.
class Meter {
 public:
  explicit Meter(std::string name, bool logs = true)
      : report_{.name = std::move(name)},
        quiet_until_(logs ? absl::InfinitePast() : absl::InfiniteFuture()) {}

  void CountRead(uint64_t bytes);
  void CountWritten(uint64_t bytes);
  void CountLateCall();
  void CountFailure(const absl::Status& error);

  // With only the name, the counts and the last error.
  Tier::Report GetReport() const;

 private:
  mutable absl::Mutex mutex_;
  Tier::Report report_ ABSL_GUARDED_BY(mutex_);
  absl::Time quiet_until_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::tiers
