#pragma once

#include <absl/synchronization/mutex.h>
#include <absl/time/time.h>

#include <functional>
#include <list>
#include <map>
#include <thread>
#include <vector>

#include "kvdepot/key.h"

namespace kvdepot::depot {

// A thread pool whose tasks keep their deadlines while they are queued. The earliest deadline goes
// first, unless that task needs a chunk on which another is working. The destructor lets all tasks
// end. Thread-safe.
class DeadlinePool {
 public:
  // Exactly one of the first two functions is called.
  struct Task {
    absl::Time deadline;
    std::function<void()> run;
    std::function<void()> expire;  // At the deadline, if it could not start. It must be quick.
    std::function<bool(const Key&)> needs = [](const Key& /*chunk*/) { return false; };
    Key works_on{};
  };

  DeadlinePool(const char* name, size_t threads);
  ~DeadlinePool();

  void Post(Task task);

 private:
  void RunTasks();
  void ExpireTasks();
  bool HasEnded() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ && queued_.empty() && running_.empty();
  }

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::multimap<absl::Time, Task> queued_ ABSL_GUARDED_BY(mutex_);
  std::list<Key> running_ ABSL_GUARDED_BY(mutex_);  // What each running task works on.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace kvdepot::depot
