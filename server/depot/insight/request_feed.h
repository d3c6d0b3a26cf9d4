#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>
#include <utility>
#include <vector>

#include "server/depot/insight/profile.h"

namespace kvdepot::depot {

// The lookups that one reader of a trace has yet to take. Adding never waits: what does not fit is
// counted as lost. Thread-safe.
class RequestFeed {
 public:
  struct Request {
    absl::Time time;
    std::shared_ptr<const Profile> profile;
    std::vector<Key> keys;
  };
  struct Batch {
    uint64_t lost = 0;
    std::vector<Request> requests;
  };

  void Add(absl::Time time, std::shared_ptr<const Profile> profile, std::span<const Key> keys) {
    constexpr size_t kMostKeys = size_t{1} << 19;
    constexpr size_t kKeysForARequest = 8;
    const absl::MutexLock lock(&mutex_);
    keys_ += keys.size() + kKeysForARequest;
    if (keys_ > kMostKeys) {
      ++batch_.lost;
    } else {
      batch_.requests.push_back({time, std::move(profile), {keys.begin(), keys.end()}});
    }
  }

  Batch Take() {
    const absl::MutexLock lock(&mutex_);
    keys_ = 0;
    return std::exchange(batch_, {});
  }

 private:
  absl::Mutex mutex_;
  Batch batch_ ABSL_GUARDED_BY(mutex_);
  size_t keys_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::depot
