#pragma once

#include <functional>
#include <span>

#include "common/cuda.h"

namespace kvdepot::bench {

// GPU memory, with its size.
struct Buffer {
  cuda::DeviceMemory memory;
  size_t bytes = 0;

  std::byte* at(size_t offset) const { return memory.get() + offset; }
};

// Times short kernels on memory that is not in the L2 cache. merge_triton.py does the same.
class Rig {
 public:
  // Enqueues one launch on the rig's stream, with the inputs and outputs of one set.
  using Launch = std::function<absl::Status(size_t set)>;

  static absl::StatusOr<Rig> Create();

  // How many sets of `bytes` to rotate through. Each is used once between flushes of the cache, or
  // together they are many times its size.
  static size_t SetsFor(uint64_t bytes);

  // The median time of one launch, from replays of a graph of many.
  absl::StatusOr<double> Microseconds(size_t sets, const Launch& launch);

  // The time of a device-to-device copy that reads and writes `traffic` bytes in all.
  absl::StatusOr<double> CopyMicroseconds(uint64_t traffic);

  // Rounds `bytes` up to 8.
  absl::StatusOr<Buffer> RandomBuffer(size_t bytes);
  absl::Status Fill(const Buffer& buffer, uint64_t seed);
  absl::StatusOr<uint64_t> Digest(const Buffer& buffer);

  // Copies in any direction, after all that is enqueued, and waits for it.
  absl::Status Copy(void* to, const void* from, size_t bytes);

  cudaStream_t stream() const { return stream_.get(); }

 private:
  Rig() = default;

  absl::StatusOr<double> Median(size_t launches, const std::function<absl::Status()>& enqueue);

  cuda::Stream stream_;
  cuda::Event start_;
  cuda::Event stop_;
  Buffer flush_;
  uint64_t seed_ = 0;
};

}  // namespace kvdepot::bench
