#pragma once

#include <absl/synchronization/mutex.h>

#include <thread>

#include "bench/transfer/machine.h"
#include "client/harness/stopwatch.h"

namespace kvdepot::bench {

// Computes without a pause, on its own thread, for as long as it lives.
class BusyWorker {
 public:
  explicit BusyWorker(Machine& machine)
      : thread_([this, &machine](const std::stop_token& stop) {
          while (!stop.stop_requested() && Step(machine)) {
          }
        }) {}

  // Runs `work`, and returns the steps a second over the whole steps that overlap it.
  template <typename Work>
  absl::StatusOr<double> RateDuring(Work work) {
    const Mark first = NextMark();
    work();
    const Mark last = NextMark();
    const absl::MutexLock lock(&mutex_);
    if (!status_.ok()) return status_;
    return static_cast<double>(last.steps - first.steps) / (last.seconds - first.seconds);
  }

 private:
  // The end of a step.
  struct Mark {
    uint64_t steps = 0;
    double seconds = 0;
  };

  bool Step(Machine& machine) {
    const absl::Status status = machine.Compute();
    const absl::MutexLock lock(&mutex_);
    status_ = status;
    mark_ = {mark_.steps + 1, watch_.seconds()};
    stepped_.SignalAll();
    return status.ok();
  }

  Mark NextMark() {
    const absl::MutexLock lock(&mutex_);
    if (status_.ok()) stepped_.Wait(&mutex_);
    return mark_;
  }

  const harness::Stopwatch watch_;
  absl::Mutex mutex_;
  absl::CondVar stepped_;
  Mark mark_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);

  std::jthread thread_;
};

}  // namespace kvdepot::bench
