#pragma once

#include <absl/synchronization/mutex.h>

#include <memory>
#include <thread>
#include <vector>

#include "server/depot/operation.h"

namespace kvdepot::depot {

// Holds operations until the CPU has seen their ordering points pass. No stream of the daemon ever
// waits on a worker, so one that never signals delays nobody else. Thread-safe.
class WaitingRoom {
 public:
  WaitingRoom();
  // Requires that all that wait have been interrupted, or soon will be.
  ~WaitingRoom();

  // Starts the operation when it is ready, or aborts it when it is interrupted.
  void Add(std::shared_ptr<Operation> operation);

 private:
  void Run();
  bool HasArrivals() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !arrivals_.empty(); }
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return stopping_ || HasArrivals(); }

  absl::Mutex mutex_;
  std::vector<std::shared_ptr<Operation>> arrivals_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace kvdepot::depot
