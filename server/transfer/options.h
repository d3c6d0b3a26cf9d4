#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <thread>
#include <vector>

#include "common/limits.h"

namespace kvdepot::transfer {

// How bytes cross between a GPU and the host pool.
enum class Path {
  kAuto,
  kDirect,  // The copy engine moves each page, in batches.
  kStaged,  // It moves whole objects, and a kernel scatters or gathers them in the GPU pool.
};

// How stores keep bfloat16. Loads take either form.
enum class Codec {
  kNone,
  kLossless,
  kAuto,  // Lossless for large stores, while the pool or PCIe is the limit.
};
inline std::vector<std::string> CodecNames() { return {"none", "lossless", "auto"}; }

struct Options {
  Path path = Path::kAuto;
  Codec codec = Codec::kNone;
  uint64_t gpu_staging_bytes = 256 * kMiB;  // For staging.
  uint64_t gpu_cache_bytes = 0;
  // Threads that copy host memory, for each direction.
  uint32_t cpu_threads = std::clamp(std::thread::hardware_concurrency(), 1U, 4U);
};

}  // namespace kvdepot::transfer
