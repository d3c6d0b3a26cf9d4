#include "bench/transfer/busy_kernel.h"
#include "bench/transfer/machine.h"
#include "common/cuda.h"
#include "common/limits.h"

namespace kvdepot::bench {
namespace {

class GpuMachine final : public Machine {
 public:
  explicit GpuMachine(std::span<std::byte> worker) : worker_(worker) {}

  absl::Status Open() {
    void* host = nullptr;
    KVD_CUDA(cudaHostAlloc(&host, worker_.size(), cudaHostAllocDefault));
    host_.reset(static_cast<std::byte*>(host));
    KVD_ASSIGN_OR_RETURN(weights_, cuda::Allocate(kWeightBytes));
    KVD_ASSIGN_OR_RETURN(copies_, cuda::MakeStream());
    KVD_ASSIGN_OR_RETURN(compute_, cuda::MakeStream());
    return absl::OkStatus();
  }

  absl::Status CopyIn(size_t offset, size_t bytes) override {
    return Copy(&worker_[offset], host_.get() + offset, bytes);
  }
  absl::Status CopyOut(size_t offset, size_t bytes) override {
    return Copy(host_.get() + offset, &worker_[offset], bytes);
  }

  absl::Status Compute() override {
    for (int layer = 0; layer < 8; ++layer) {
      KVD_CUDA(LaunchBusyKernel(weights_.get(), kWeightBytes, compute_.get()));
    }
    KVD_CUDA(cudaStreamSynchronize(compute_.get()));
    return absl::OkStatus();
  }

 private:
  static constexpr size_t kWeightBytes = 256 * kMiB;

  absl::Status Copy(void* to, const void* from, size_t bytes) const {
    KVD_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, copies_.get()));
    KVD_CUDA(cudaStreamSynchronize(copies_.get()));
    return absl::OkStatus();
  }

  const std::span<std::byte> worker_;
  std::unique_ptr<std::byte, cuda::Deleter<cudaFreeHost>> host_;
  cuda::DeviceMemory weights_;
  cuda::Stream copies_;
  cuda::Stream compute_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Machine>> MakeGpuMachine(std::span<std::byte> worker) {
  auto machine = std::make_unique<GpuMachine>(worker);
  KVD_RETURN_IF_ERROR(machine->Open());
  return machine;
}

}  // namespace kvdepot::bench
