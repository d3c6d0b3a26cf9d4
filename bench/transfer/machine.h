// What a benchmark does beside the daemon: the limit's copy, and a busy worker's computing.

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>

namespace kvdepot::bench {

class Machine {
 public:
  virtual ~Machine() = default;

  // One contiguous copy, to or from the worker's memory. Both return when it has ended.
  virtual absl::Status CopyIn(size_t offset, size_t bytes) = 0;
  virtual absl::Status CopyOut(size_t offset, size_t bytes) = 0;

  // One step of memory-bound work, on memory of its own. May run beside a copy.
  virtual absl::Status Compute() = 0;
};

// memcpy on `threads` threads, to and from huge pages.
absl::StatusOr<std::unique_ptr<Machine>> MakeCpuMachine(std::span<std::byte> worker,
                                                        size_t threads);

// cudaMemcpyAsync, to and from pinned memory.
absl::StatusOr<std::unique_ptr<Machine>> MakeGpuMachine(std::span<std::byte> worker);

}  // namespace kvdepot::bench
