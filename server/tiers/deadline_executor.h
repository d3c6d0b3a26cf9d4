#pragma once

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include <memory>
#include <optional>

#include "common/thread_pool.h"

namespace kvdepot::tiers {

// Puts a deadline on calls that have none, such as fsync, by making them on a thread of its own.
// Tasks run one at a time, and none queues up behind a stuck one. Thread-safe.
class DeadlineExecutor {
 public:
  // A task may outlast this call, so it must own what it uses, or that must outlive `this`.
  absl::Status Run(absl::AnyInvocable<absl::Status()> task, absl::Time deadline) {
    const auto result = std::make_shared<std::optional<absl::Status>>();
    const auto has_ended = [&result] { return result->has_value(); };
    const absl::MutexLock lock(&mutex_);
    if (!mutex_.AwaitWithDeadline(absl::Condition(&idle_), deadline)) return Late();
    idle_ = false;
    thread_.Post([this, result, task = std::move(task)]() mutable {
      absl::Status status = task();
      const absl::MutexLock ending(&mutex_);
      *result = std::move(status);
      idle_ = true;
    });
    return mutex_.AwaitWithDeadline(absl::Condition(&has_ended), deadline) ? **result : Late();
  }

 private:
  static absl::Status Late() { return absl::DeadlineExceededError("it did not end in time"); }

  absl::Mutex mutex_;
  bool idle_ ABSL_GUARDED_BY(mutex_) = true;

  ThreadPool thread_{"disk-control", 1};  // Last, so that it is joined first.
};

}  // namespace kvdepot::tiers
