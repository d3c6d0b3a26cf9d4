// What a benchmark does beside the daemon: the limit's copy, and a busy worker's computing.

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>

#include "kvdepot/operation.h"

namespace kvdepot::bench {

class Machine {
 public:
  virtual ~Machine() = default;

  // One contiguous copy, to or from the worker's memory. Both return when it has ended.
  virtual absl::Status CopyIn(size_t offset, size_t bytes) = 0;
  virtual absl::Status CopyOut(size_t offset, size_t bytes) = 0;

  // Both are memory-bound work on memory of their own, and return when it has ended.
  // One step of decoding, with its own small copies in and out. May run beside a copy.
  virtual absl::Status Decode() = 0;
  // Each layer rewrites about `bytes`, once `load`, if it is not null, has brought that layer.
  virtual absl::Status Forward(uint32_t layers, uint64_t bytes, const Operation* load) = 0;
};

// memcpy on `threads` threads, to and from huge pages.
absl::StatusOr<std::unique_ptr<Machine>> MakeCpuMachine(std::span<std::byte> worker,
                                                        size_t threads);

// cudaMemcpyAsync, to and from pinned memory.
absl::StatusOr<std::unique_ptr<Machine>> MakeGpuMachine(std::span<std::byte> worker);

}  // namespace kvdepot::bench
