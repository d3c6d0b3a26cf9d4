#pragma once

#include <absl/synchronization/mutex.h>

#include <atomic>
#include <deque>
#include <memory>
#include <thread>

#include "server/transfer/copier.h"
#include "server/transfer/fair_queue.h"

namespace kvdepot::transfer {

// Feeds jobs to one copier, piece by piece. Thread-safe.
class Queue {
 public:
  // While `higher_priority` has work, this queue only trickles. If it is given, it must outlive
  // this.
  Queue(std::unique_ptr<Copier> copier, Order order, const Queue* higher_priority = nullptr);
  // Lets all jobs finish.
  ~Queue();

  // If the queue is idle, the first pieces start on the calling thread, so that the copy does not
  // wait for another to wake; a tiny job may even finish there. The caller must therefore hold no
  // lock that a job takes.
  void Submit(std::shared_ptr<Job> job);

  // When a job last came while another was being copied.
  absl::Time LastBacklog() const;

 private:
  enum class Driver { kNobody, kSubmitter, kThread };
  struct Flight {
    Job* job;
    Piece piece;
  };

  void Run();
  bool IsWanted() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Collects new jobs. Returns false, having given up driving, if nothing is left to do.
  bool KeepDriving();
  bool MustYield() const {
    return higher_priority_ != nullptr && higher_priority_->driver_ != Driver::kNobody;
  }
  // Returns false if no piece can start now.
  bool StartPiece();
  void EndOldestPiece();

  const Queue* const higher_priority_;

  mutable absl::Mutex mutex_;
  absl::Time last_backlog_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  std::deque<std::shared_ptr<Job>> inbox_ ABSL_GUARDED_BY(mutex_);
  std::atomic<Driver> driver_ = Driver::kNobody;  // Written under the mutex.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  // Only the driver touches these.
  const std::unique_ptr<Copier> copier_;
  FairQueue jobs_;
  std::deque<Flight> flights_;  // Oldest first.
  uint64_t cost_in_flight_ = 0;

  std::thread thread_;
};

}  // namespace kvdepot::transfer
