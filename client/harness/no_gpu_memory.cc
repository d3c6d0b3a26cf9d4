// Takes the place of gpu_memory.cc in a build without the CUDA Toolkit.

#include "client/harness/worker_memory.h"

namespace kvdepot::harness {

absl::StatusOr<std::string> FindGpu() {
  return absl::FailedPreconditionError("this program was built without the CUDA Toolkit");
}

absl::StatusOr<std::unique_ptr<WorkerMemory>> AllocateOnGpu(size_t /*bytes*/) {
  return FindGpu().status();
}

}  // namespace kvdepot::harness
