// Enqueues checked operations. Without the CUDA Toolkit, no_launch.cc refuses them.

#pragma once

#include <absl/status/status.h>

#include "kernels/merge.h"
#include "kernels/paged_copy.h"

struct CUstream_st;

namespace kvdepot::kernels {

absl::Status Enqueue(Direction direction, const PagedCopy& copy, CUstream_st* stream);
absl::Status Enqueue(const MergePlan& plan, CUstream_st* stream);

}  // namespace kvdepot::kernels
