#pragma once

#include <cuda_runtime_api.h>

#include "kernels/merge.h"

namespace kvdepot::kernels {

// Enqueues the merge on `stream`. Requires that no size is 0.
[[nodiscard]] cudaError_t LaunchMerge(const MergePlan& plan, cudaStream_t stream);

}  // namespace kvdepot::kernels
