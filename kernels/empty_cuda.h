#pragma once

#include <cuda_runtime_api.h>

namespace kvdepot::kernels {

// Does nothing, but like any kernel it has to wait for its process's time slice on the GPU.
[[nodiscard]] cudaError_t LaunchEmptyKernel(cudaStream_t stream);

}  // namespace kvdepot::kernels
