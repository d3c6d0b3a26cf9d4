#pragma once

#include <absl/synchronization/mutex.h>

#include <thread>
#include <vector>

#include "bench/transfer/machine.h"
#include "client/harness/stopwatch.h"

namespace kvdepot::bench {

// Decodes without a pause, on its own thread, for as long as it lives.
class BusyWorker {
 public:
  explicit BusyWorker(Machine& machine)
      : thread_([this, &machine](const std::stop_token& stop) {
          while (!stop.stop_requested() && Step(machine)) {
          }
        }) {}

  // Runs `work`, and returns the steps a second over the steps that lie wholly within it; or, if
  // there is none, over those that overlap it.
  template <typename Work>
  absl::StatusOr<double> RateDuring(Work work) {
    const size_t first = AwaitStep();
    work();
    const size_t last = AwaitStep();
    const absl::MutexLock lock(&mutex_);
    if (!status_.ok()) return status_;
    const size_t end = last - first > 1 ? last - 1 : last;
    return static_cast<double>(end - first) / (ends_[end] - ends_[first]);
  }

 private:
  bool Step(Machine& machine) {
    const absl::Status status = machine.Decode();
    const absl::MutexLock lock(&mutex_);
    status_ = status;
    ends_.push_back(watch_.seconds());
    stepped_.SignalAll();
    return status.ok();
  }

  // Returns the number of the step that has just ended.
  size_t AwaitStep() {
    const absl::MutexLock lock(&mutex_);
    if (status_.ok()) stepped_.Wait(&mutex_);
    return ends_.size() - 1;
  }

  const harness::Stopwatch watch_;
  absl::Mutex mutex_;
  absl::CondVar stepped_;
  std::vector<double> ends_ ABSL_GUARDED_BY(mutex_);  // Of the steps, in seconds.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);

  std::jthread thread_;
};

}  // namespace kvdepot::bench
