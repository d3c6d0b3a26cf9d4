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
    KVD_ASSIGN_OR_RETURN(host_, cuda::AllocatePinned(worker_.size()));
    KVD_ASSIGN_OR_RETURN(batch_, cuda::AllocatePinned(kInputBytes));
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

  // It moves 16 GiB through the GPU's memory, as a step of Llama-3.1-8B does.
  absl::Status Decode() override {
    KVD_CUDA(cudaMemcpyAsync(weights_.get(), batch_.get(), kInputBytes, cudaMemcpyDefault,
                             compute_.get()));
    KVD_RETURN_IF_ERROR(EnqueueLayers(32, kWeightBytes, nullptr));
    KVD_CUDA(cudaMemcpyAsync(batch_.get(), weights_.get(), kOutputBytes, cudaMemcpyDefault,
                             compute_.get()));
    KVD_CUDA(cudaStreamSynchronize(compute_.get()));
    return absl::OkStatus();
  }

  absl::Status Forward(uint32_t layers, uint64_t bytes, const Operation* load) override {
    KVD_RETURN_IF_ERROR(EnqueueLayers(layers, bytes, load));
    KVD_CUDA(cudaStreamSynchronize(compute_.get()));
    return absl::OkStatus();
  }

 private:
  static constexpr size_t kWeightBytes = 256 * kMiB;
  static constexpr size_t kInputBytes = 64 * kKiB;
  static constexpr size_t kOutputBytes = 4 * kKiB;

  absl::Status EnqueueLayers(uint32_t layers, uint64_t bytes, const Operation* load) {
    for (uint32_t layer = 0; layer < layers; ++layer) {
      if (load != nullptr) KVD_RETURN_IF_ERROR(load->EnqueueWaitForLayer(layer, compute_.get()));
      for (uint64_t done = 0; done < bytes; done += kWeightBytes) {
        const uint64_t some = std::clamp(bytes - done, 4 * kKiB, kWeightBytes);
        KVD_CUDA(LaunchBusyKernel(weights_.get(), some, compute_.get()));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) const {
    KVD_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, copies_.get()));
    KVD_CUDA(cudaStreamSynchronize(copies_.get()));
    return absl::OkStatus();
  }

  const std::span<std::byte> worker_;
  cuda::PinnedMemory host_;
  cuda::PinnedMemory batch_;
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
