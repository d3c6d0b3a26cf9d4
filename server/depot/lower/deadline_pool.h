#pragma once

#include <absl/time/time.h>

#include <functional>
#include <map>

#include "common/thread_pool.h"

namespace kvdepot::depot {

// A thread pool whose tasks keep their deadlines while they are queued. The earliest deadline goes
// first. The destructor lets all tasks end. Thread-safe.
class DeadlinePool {
 public:
  // Exactly one of the two functions is called.
  struct Task {
    absl::Time deadline;
    std::function<void()> run;
    std::function<void()> expire;  // At the deadline, if no thread was free. It must be quick.
  };

  DeadlinePool(const char* name, size_t threads);
  ~DeadlinePool();

  void Post(Task task);

 private:
  void RunFirst();
  void ExpireTasks();

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::multimap<absl::Time, Task> queued_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  ThreadPool threads_;
  std::jthread timer_;
};

}  // namespace kvdepot::depot
