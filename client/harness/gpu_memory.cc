#include "client/harness/gpu_memory.h"

namespace kvdepot::harness {

absl::StatusOr<std::string> FindGpu() {
  cudaDeviceProp properties{};
  KVD_CUDA(cudaGetDeviceProperties(&properties, 0));
  return properties.name;
}

absl::Status GpuMemory::Set(uint8_t every_byte) {
  KVD_CUDA(cudaMemset(bytes().data(), every_byte, bytes_));
  KVD_CUDA(cudaStreamSynchronize(nullptr));
  return absl::OkStatus();
}

absl::Status GpuMemory::Write(size_t offset, std::span<const std::byte> from) {
  KVD_CUDA(cudaMemcpy(bytes().data() + offset, from.data(), from.size(), cudaMemcpyHostToDevice));
  KVD_CUDA(cudaStreamSynchronize(nullptr));  // From pageable memory, the copy may still be running.
  return absl::OkStatus();
}

absl::Status GpuMemory::Read(size_t offset, std::span<std::byte> to) const {
  KVD_CUDA(cudaMemcpy(to.data(), bytes().data() + offset, to.size(), cudaMemcpyDeviceToHost));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<WorkerMemory>> AllocateOnGpu(size_t bytes) {
  KVD_ASSIGN_OR_RETURN(cuda::DeviceMemory memory, cuda::Allocate(bytes));
  return std::make_unique<GpuMemory>(std::move(memory), bytes);
}

}  // namespace kvdepot::harness
