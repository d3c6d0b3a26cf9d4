#pragma once

#include <cuda_runtime_api.h>

#include "kernels/coded_copy.h"

namespace kvdepot::kernels {

// Enqueues the copy on `stream`. `overflowed` may be pinned host memory: a frame writes it once.
[[nodiscard]] cudaError_t LaunchCodedCopy(Direction direction, const CodedCopy& copy,
                                          cudaStream_t stream);

}  // namespace kvdepot::kernels
