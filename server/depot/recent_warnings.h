#pragma once

#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include <map>
#include <string>
#include <vector>

namespace kvdepot::depot {

// What has lately cost stores or hits, for the log and for `kvdepot status`. Thread-safe.
class RecentWarnings {
 public:
  // Logs each text at most once a minute, so a text should have no number that changes.
  void Raise(const std::string& text);
  // Those that were raised in the last minute or two.
  std::vector<std::string> List();

 private:
  void ForgetOld(absl::Time now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  std::map<std::string, absl::Time> logged_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::depot
