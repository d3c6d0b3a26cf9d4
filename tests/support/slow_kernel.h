#pragma once

#include <cuda_runtime_api.h>

namespace kvdepot::test {

// One kernel that idles for `milliseconds`, and only then copies. `bytes` is a multiple of 16.
cudaError_t LaunchSlowCopy(void* to, const void* from, size_t bytes, int milliseconds,
                           cudaStream_t stream);

}  // namespace kvdepot::test
