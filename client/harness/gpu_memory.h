#pragma once

#include "client/harness/worker_memory.h"
#include "common/cuda.h"

namespace kvdepot::harness {

// Memory on the current GPU, however it was allocated. Only built with the CUDA Toolkit.
class GpuMemory final : public WorkerMemory {
 public:
  GpuMemory(std::shared_ptr<std::byte> start, size_t bytes)
      : start_(std::move(start)), bytes_(bytes) {}

  std::span<std::byte> bytes() const override { return {start_.get(), bytes_}; }
  absl::Status Set(uint8_t every_byte) override;
  absl::Status Write(size_t offset, std::span<const std::byte> from) override;
  absl::Status Read(size_t offset, std::span<std::byte> to) const override;

 private:
  const std::shared_ptr<std::byte> start_;
  const size_t bytes_;
};

}  // namespace kvdepot::harness
