// Finds GPUs and takes memory on them. Only built with the CUDA Toolkit.

#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "common/cuda.h"
#include "server/memory/free_list.h"

namespace kvdepot::memory {

struct Gpu {
  int ordinal = 0;
  std::string uuid;
  std::string name;
  int numa_node = 0;
  bool shareable = true;
  int driver_version = 0;
};

// Creates no context. Fails if the driver is missing or shows no GPU.
absl::StatusOr<std::vector<Gpu>> VisibleGpus();

// The error says why the daemon does not see this GPU.
absl::StatusOr<Gpu> FindGpu(const std::string& uuid);

// The daemon's own memory on one GPU, through which small pages are staged.
struct GpuPool {
  cuda::DeviceMemory memory;
  uint64_t bytes = 0;
};

// Creates the daemon's context on the GPU and takes `bytes`; on a nearly full GPU, a half, a
// quarter and so on.
absl::StatusOr<GpuPool> OpenGpuPool(const Gpu& gpu, uint64_t bytes);

// Pins host memory for copies by every GPU, for the life of the process.
absl::Status PinHostMemory(const Gpu& gpu, Extent extent);
absl::Status UnpinHostMemory(const Gpu& gpu, Extent extent);

}  // namespace kvdepot::memory
