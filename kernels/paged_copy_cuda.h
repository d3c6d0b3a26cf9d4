#pragma once

#include <cuda_runtime_api.h>

#include "kernels/paged_copy.h"

namespace kvdepot::kernels {

// Enqueues the copy on `stream`, with the widest accesses, up to 16 bytes, that all its addresses
// allow. Requires that no strip is empty. The strips are not needed after it returns.
[[nodiscard]] cudaError_t LaunchPagedCopy(Direction direction, const PagedCopy& copy,
                                          cudaStream_t stream);

}  // namespace kvdepot::kernels
