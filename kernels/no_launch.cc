#include "kernels/launch.h"

namespace kvdepot::kernels {
namespace {

absl::Status NoCuda() {
  return absl::FailedPreconditionError(
      "kvdepot was built without the CUDA Toolkit; rebuild it, or use Executor::Cpu()");
}

}  // namespace

absl::Status Enqueue(Direction /*direction*/, const PagedCopy& /*copy*/, CUstream_st* /*stream*/) {
  return NoCuda();
}

absl::Status Enqueue(const MergePlan& /*plan*/, CUstream_st* /*stream*/) { return NoCuda(); }

}  // namespace kvdepot::kernels
