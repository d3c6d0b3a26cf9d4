#pragma once

#include <cuda_runtime_api.h>

namespace kvdepot::bench {

// Reads and rewrites `bytes` of GPU memory on every multiprocessor, as a decoding step does.
cudaError_t LaunchBusyKernel(void* memory, size_t bytes, cudaStream_t stream);

}  // namespace kvdepot::bench
