#include "client/cpp/gpu_export.h"

namespace kvdepot::client {

absl::StatusOr<GpuExport> ExportGpuMemory(std::span<const Bytes> /*ranges*/,
                                          const SharedMemory& /*words*/) {
  return absl::InvalidArgumentError("this client was built without the CUDA Toolkit");
}

}  // namespace kvdepot::client
