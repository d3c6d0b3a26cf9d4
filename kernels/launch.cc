#include "kernels/launch.h"

#include "common/cuda.h"
#include "kernels/merge_cuda.h"
#include "kernels/paged_copy_cuda.h"

namespace kvdepot::kernels {

absl::Status Enqueue(Direction direction, const PagedCopy& copy, CUstream_st* stream) {
  return cuda::Check(LaunchPagedCopy(direction, copy, stream), "launching the copy");
}

absl::Status Enqueue(const MergePlan& plan, CUstream_st* stream) {
  return cuda::Check(LaunchMerge(plan, stream), "launching the merge");
}

}  // namespace kvdepot::kernels
