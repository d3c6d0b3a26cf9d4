#pragma once

#include <absl/synchronization/mutex.h>

#include <deque>
#include <memory>
#include <thread>

#include "server/transfer/copier.h"

namespace kvdepot::transfer {

// A load or store, as a source of pieces. Calls come from one thread at a time.
class Job {
 public:
  virtual ~Job() = default;

  // Jobs of one owner run in order; owners take turns.
  virtual uint64_t owner() const = 0;

  virtual bool HasMore() const = 0;
  // About `max_bytes` or less; empty if there turns out to be nothing to copy.
  virtual Piece NextPiece(uint64_t max_bytes) = 0;
  // Once for each piece, in order.
  virtual void PieceEnded(const absl::Status& status) = 0;
  // The last call: there is no more, and nothing is in flight.
  virtual void Finish() = 0;
};

// Feeds jobs to one copier, piece by piece. Thread-safe.
class Queue {
 public:
  explicit Queue(std::unique_ptr<Copier> copier);
  // Lets all jobs finish.
  ~Queue();

  // If the queue is idle, the first pieces start on the calling thread, so that the copy does not
  // wait for another to wake. The caller must therefore hold no lock that a job takes.
  void Submit(std::shared_ptr<Job> job);

 private:
  enum class Driver { kNobody, kSubmitter, kThread };
  struct Flight {
    std::shared_ptr<Job> job;
    Piece piece;
    uint64_t bytes = 0;
  };

  void Run();
  bool IsWanted() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Collects new jobs. Returns false, having given up driving, if nothing is left to do.
  bool KeepDriving();
  // Returns false if no piece can start now.
  bool StartPiece();
  void EndOldestPiece();
  void FinishIfDone(const std::shared_ptr<Job>& job);

  absl::Mutex mutex_;
  std::deque<std::shared_ptr<Job>> inbox_ ABSL_GUARDED_BY(mutex_);
  Driver driver_ ABSL_GUARDED_BY(mutex_) = Driver::kNobody;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  // Only the driver touches these.
  const std::unique_ptr<Copier> copier_;
  std::deque<std::shared_ptr<Job>> jobs_;  // In the order of their turns.
  std::deque<Flight> flights_;             // Oldest first.
  uint64_t bytes_in_flight_ = 0;

  std::thread thread_;
};

}  // namespace kvdepot::transfer
