#pragma once

#include <absl/functional/any_invocable.h>
#include <absl/synchronization/mutex.h>

#include <deque>
#include <thread>
#include <vector>

namespace kvdepot {

// Runs tasks on its own threads, starting them in order. The destructor lets all of them finish.
class ThreadPool {
 public:
  explicit ThreadPool(size_t threads) {
    for (size_t i = 0; i < threads; ++i) {
      threads_.emplace_back([this] {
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
