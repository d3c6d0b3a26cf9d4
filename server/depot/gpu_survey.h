#pragma once

#include <absl/synchronization/mutex.h>

#include <optional>
#include <string>
#include <vector>

namespace kvdepot::depot {

// What the daemon finds out about the machine's GPUs as it starts. Thread-safe.
class GpuSurvey {
 public:
  // Logs the visible GPUs, and returns their NUMA nodes. May be slow.
  std::vector<int> Run();

  // Set once Run has found that the machine's GPUs cannot be used.
  std::optional<std::string> warning() const {
    const absl::MutexLock lock(&mutex_);
    return warning_;
  }

 private:
  mutable absl::Mutex mutex_;
  std::optional<std::string> warning_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::depot
