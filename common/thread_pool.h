#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/synchronization/mutex.h>
#include <pthread.h>

#include <deque>
#include <thread>
#include <vector>

namespace kvdepot {

// Names the calling thread for top, gdb and perf, in at most 15 characters.
inline void NameThread(const char* name) { pthread_setname_np(pthread_self(), name); }

// Runs tasks on its own threads, starting them in order. The destructor lets all of them finish.
class ThreadPool {
 public:
  ThreadPool(const char* name, size_t threads) {
    for (size_t i = 0; i < threads; ++i) {
      threads_.emplace_back([this, name] {
        NameThread(name);
        while (absl::AnyInvocable<void()> task = Take()) task();
      });
    }
  }
  ~ThreadPool() {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }

  void Post(absl::AnyInvocable<void()> task) {
    const absl::MutexLock lock(&mutex_);
    tasks_.push_back(std::move(task));
  }

 private:
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || !tasks_.empty(); }

  absl::AnyInvocable<void()> Take() {
    const absl::MutexLock lock(&mutex_, absl::Condition(this, &ThreadPool::HasNews));
    if (tasks_.empty()) return nullptr;
    absl::AnyInvocable<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  absl::Mutex mutex_;
  std::deque<absl::AnyInvocable<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::vector<std::jthread> threads_;  // Last, so that they are joined first.
};

}  // namespace kvdepot
