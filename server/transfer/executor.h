#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "server/transfer/queue.h"

namespace kvdepot::transfer {

// The thread of one device. It takes each of that device's jobs from its arrival to its end: it
// polls the ordering point, has the job plan its copies, and starts and ends the pieces.
//
// It never waits for a worker, and neither does any stream of the daemon. So a worker that does not
// reach an ordering point delays nobody else.
class Executor {
 public:
  struct Copiers {
    std::unique_ptr<Copier> loads;
    std::unique_ptr<Copier> stores;
    std::unique_ptr<Copier> write_backs;  // Only with a GPU cache.
  };

  Executor(std::string thread_name, Copiers copiers);
  // Lets all jobs end. Requires that those that are still waiting have been interrupted.
  ~Executor();

  // From any thread.
  void Post(std::shared_ptr<Job> job);

  // Only for jobs, on the executor's thread.
  const Queue& loads() const { return loads_; }

 private:
  void Run();
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return woken_; }
  // Collects new jobs, waiting for news for at most `pause`. Returns false when it is time to stop.
  bool Collect(absl::Duration pause);
  // Moves the jobs that are ready to their queues. Returns how long the next call can wait.
  absl::Duration PollWaitingJobs();
  Queue& QueueOf(const Job& job);
  void Wake();

  absl::Mutex mutex_;  // Nothing else is locked under it.
  std::vector<std::shared_ptr<Job>> inbox_ ABSL_GUARDED_BY(mutex_);
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  const Copier::Wake wake_ = [this] { Wake(); };

  // Only the executor's thread touches these.
  std::vector<std::shared_ptr<Job>> waiting_;  // In the order of arrival.
  absl::Duration poll_pause_;
  Queue::Clock::time_point next_poll_;
  Queue loads_;
  std::optional<Queue> write_backs_;
  Queue stores_;

  std::thread thread_;
};

}  // namespace kvdepot::transfer
