#include "server/transfer/worker_probe.h"

#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include "common/thread_pool.h"
#include "kernels/empty_cuda.h"

namespace kvdepot::transfer {
namespace {

// On an idle GPU the kernel has run after 50 us, or 350 if the GPU has dozed off. On a busy one it
// waits for the end of a time slice, about 1,000.
constexpr absl::Duration kPatience = absl::Microseconds(450);
// A look takes about 200 us from a busy worker, and nothing from an idle one.
constexpr absl::Duration kBusyPeriod = absl::Milliseconds(60);
constexpr absl::Duration kIdlePeriod = absl::Milliseconds(5);
// Looks in a row that must disagree with the answer. A kernel can slip in between two steps.
constexpr int kLooksToBusy = 2;
constexpr int kLooksToIdle = 4;

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerProbe>> WorkerProbe::Create(int ordinal) {
  // The highest priority keeps it from queueing behind our own kernels.
  int least = 0;
  int greatest = 0;
  KVD_CUDA(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  KVD_ASSIGN_OR_RETURN(cuda::Stream stream, cuda::MakeStream(greatest));
  KVD_ASSIGN_OR_RETURN(cuda::Event ran, cuda::MakeEvent());
  KVD_CUDA(kernels::LaunchEmptyKernel(stream.get()));  // The first launch loads it.
  return std::unique_ptr<WorkerProbe>(new WorkerProbe(ordinal, std::move(stream), std::move(ran)));
}

WorkerProbe::WorkerProbe(int ordinal, cuda::Stream stream, cuda::Event ran)
    : ordinal_(ordinal),
      stream_(std::move(stream)),
      ran_(std::move(ran)),
      thread_([this] { Run(); }) {}

WorkerProbe::~WorkerProbe() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  thread_.join();
}

bool WorkerProbe::IsBusy() {
  const absl::MutexLock lock(&mutex_);
  asked_ = true;
  return busy_;
}

void WorkerProbe::Run() {
  NameThread("gpu-probe");
  while (true) {
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(this, &WorkerProbe::HasNews));
      if (stopping_) return;
      asked_ = false;
    }
    const bool busy = busy_;
    int looks = busy ? kLooksToIdle : kLooksToBusy;
    // An error here is one for the copies too, and they report it.
    while (looks > 0 && KernelIsKeptWaiting().value_or(busy) != busy) --looks;
    if (looks == 0) {
      busy_ = !busy;
      spdlog::debug("GPU {} is now {}", ordinal_, busy ? "idle" : "busy");
    }
    absl::SleepFor(busy_ ? kBusyPeriod : kIdlePeriod);
  }
}

// If this thread is late, the kernel seems to have been quick.
absl::StatusOr<bool> WorkerProbe::KernelIsKeptWaiting() {
  KVD_CUDA(cudaSetDevice(ordinal_));
  KVD_CUDA(kernels::LaunchEmptyKernel(stream_.get()));
  KVD_CUDA(cudaEventRecord(ran_.get(), stream_.get()));
  absl::SleepFor(kPatience);
  const bool waiting = cudaEventQuery(ran_.get()) == cudaErrorNotReady;
  while (cudaEventQuery(ran_.get()) == cudaErrorNotReady) absl::SleepFor(kPatience);
  return waiting;
}

}  // namespace kvdepot::transfer
