#pragma once

#include <absl/time/time.h>

#include <chrono>
#include <deque>
#include <memory>

#include "server/transfer/copier.h"
#include "server/transfer/fair_queue.h"

namespace kvdepot::transfer {

// Feeds jobs to one copier, piece by piece. It never waits. Not thread-safe.
class Queue {
 public:
  using Clock = std::chrono::steady_clock;

  // While `higher_priority` has work, this queue copies one small piece at a time. If it is given,
  // it must outlive this.
  Queue(std::unique_ptr<Copier> copier, Order order, const Queue* higher_priority = nullptr)
      : higher_priority_(higher_priority), copier_(std::move(copier)), jobs_(order) {}

  bool empty() const { return jobs_.empty(); }
  void Add(std::shared_ptr<Job> job);

  // Starts or ends at most one piece, and returns how long the next call can wait. It is also due
  // when a job is added, or when the copier calls `wake`.
  absl::Duration Step(const Copier::Wake& wake);

  // Whether a job has come within this time while another was being copied.
  bool HadBacklogWithin(Clock::duration time) const { return last_backlog_ > Clock::now() - time; }

 private:
  struct Flight {
    Job* job;
    Piece piece;
  };

  bool MustYield() const { return higher_priority_ != nullptr && !higher_priority_->empty(); }
  // Returns false if no piece can start now.
  bool StartPiece(const Copier::Wake& wake);
  void EndOldestPiece();

  const Queue* const higher_priority_;
  const std::unique_ptr<Copier> copier_;
  FairQueue jobs_;
  std::deque<Flight> flights_;  // Oldest first.
  uint64_t cost_in_flight_ = 0;
  Clock::time_point paused_until_;
  Clock::time_point last_backlog_ = Clock::time_point::min();
};

}  // namespace kvdepot::transfer
