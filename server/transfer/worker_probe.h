// Only built with the CUDA Toolkit.

#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include <atomic>
#include <memory>
#include <thread>

#include "common/cuda.h"

namespace kvdepot::transfer {

// Finds out whether another process is computing on a GPU, from how long an empty kernel of ours
// waits for its turn. It looks only while somebody keeps asking. Thread-safe.
class WorkerProbe {
 public:
  // `ordinal` is the calling thread's GPU.
  static absl::StatusOr<std::unique_ptr<WorkerProbe>> Create(int ordinal);
  ~WorkerProbe();

  // Does not wait, so the answer is the last look's, however old.
  bool IsBusy();

 private:
  WorkerProbe(int ordinal, cuda::Stream stream, cuda::Event ran);

  void Run();
  bool HasNews() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return asked_ || stopping_; }
  absl::StatusOr<bool> KernelIsKeptWaiting();

  const int ordinal_;
  const cuda::Stream stream_;
  const cuda::Event ran_;
  std::atomic<bool> busy_ = false;

  absl::Mutex mutex_;
  bool asked_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace kvdepot::transfer
