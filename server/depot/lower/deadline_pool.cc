#include "server/depot/lower/deadline_pool.h"

#include <absl/time/clock.h>

namespace kvdepot::depot {

DeadlinePool::DeadlinePool(const char* name, size_t threads)
    : threads_(name, threads), timer_([this] { ExpireTasks(); }) {}

DeadlinePool::~DeadlinePool() {
  const absl::MutexLock lock(&mutex_);
  stopping_ = true;
  changed_.Signal();
}

void DeadlinePool::Post(Task task) {
  {
    const absl::MutexLock lock(&mutex_);
    const absl::Time deadline = task.deadline;
    queued_.emplace(deadline, std::move(task));
    changed_.Signal();
  }
  threads_.Post([this] { RunFirst(); });
}

void DeadlinePool::RunFirst() {
  absl::ReleasableMutexLock lock(&mutex_);
  if (queued_.empty()) return;  // A task has expired.
  const auto first = queued_.extract(queued_.begin());
  lock.Release();
  first.mapped().run();
}

void DeadlinePool::ExpireTasks() {
  NameThread("tier-deadlines");
  while (true) {
    absl::ReleasableMutexLock lock(&mutex_);
    if (stopping_) return;
    const absl::Time next = queued_.empty() ? absl::InfiniteFuture() : queued_.begin()->first;
    if (absl::Now() < next) {
      changed_.WaitWithDeadline(&mutex_, next);
      continue;
    }
    const auto first = queued_.extract(queued_.begin());
    lock.Release();
    first.mapped().expire();
  }
}

}  // namespace kvdepot::depot
