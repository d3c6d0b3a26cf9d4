#pragma once

#include <absl/synchronization/mutex.h>

#include <functional>
#include <memory>
#include <vector>

namespace kvdepot::tiers {

// Lends a fixed set of things, each to one caller at a time. The last one back goes out first, so
// those that are never needed stay cold. Thread-safe.
template <typename T>
class Pool {
 public:
  // The pool must outlive it.
  using Loan = std::unique_ptr<T, std::function<void(T*)>>;

  void Add(std::unique_ptr<T> item) {
    const absl::MutexLock lock(&mutex_);
    idle_.push_back(std::move(item));
  }

  // Null if none came back in time.
  Loan Borrow(absl::Time deadline) {
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithDeadline(absl::Condition(this, &Pool::HasIdle), deadline)) return nullptr;
    Loan loan(idle_.back().release(), [this](T* item) { Add(std::unique_ptr<T>(item)); });
    idle_.pop_back();
    return loan;
  }

 private:
  bool HasIdle() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !idle_.empty(); }

  absl::Mutex mutex_;
  std::vector<std::unique_ptr<T>> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::tiers
