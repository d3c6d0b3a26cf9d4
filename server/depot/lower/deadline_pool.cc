#include "server/depot/lower/deadline_pool.h"

#include <absl/time/clock.h>

#include <algorithm>

#include "common/thread_pool.h"

namespace kvdepot::depot {

DeadlinePool::DeadlinePool(const char* name, size_t threads) {
  threads_.emplace_back([this] { ExpireTasks(); });
  for (size_t i = 0; i < threads; ++i) {
    threads_.emplace_back([this, name] {
      NameThread(name);
      RunTasks();
    });
  }
}

DeadlinePool::~DeadlinePool() {
  const absl::MutexLock lock(&mutex_);
  stopping_ = true;
  changed_.SignalAll();
}

void DeadlinePool::Post(Task task) {
  const absl::MutexLock lock(&mutex_);
  const absl::Time deadline = task.deadline;
  queued_.emplace(deadline, std::move(task));
  changed_.SignalAll();
}

void DeadlinePool::RunTasks() {
  const absl::MutexLock lock(&mutex_);
  while (!HasEnded()) {
    auto next = queued_.begin();
    while (next != queued_.end() && std::ranges::any_of(running_, std::cref(next->second.needs)))
      ++next;
    if (next == queued_.end()) {
      changed_.Wait(&mutex_);
      continue;
    }
    const auto running = running_.insert(running_.end(), next->second.works_on);
    auto task = queued_.extract(next);
    mutex_.Unlock();
    std::exchange(task, {}).mapped().run();
    mutex_.Lock();
    running_.erase(running);
    changed_.SignalAll();
  }
}

void DeadlinePool::ExpireTasks() {
  NameThread("tier-deadlines");
  const absl::MutexLock lock(&mutex_);
  while (!HasEnded()) {
    const absl::Time next = queued_.empty() ? absl::InfiniteFuture() : queued_.begin()->first;
    if (absl::Now() < next) {
      changed_.WaitWithDeadline(&mutex_, next);
      continue;
    }
    auto task = queued_.extract(queued_.begin());
    changed_.SignalAll();
    mutex_.Unlock();
    std::exchange(task, {}).mapped().expire();
    mutex_.Lock();
  }
}

}  // namespace kvdepot::depot
