// Takes the place of gpu_device.cc in a build without the CUDA Toolkit.

#include "common/status.h"
#include "common/text.h"
#include "server/transfer/device.h"

namespace kvdepot::transfer {

absl::StatusOr<std::vector<DeviceInfo>> ListGpus() {
  return absl::FailedPreconditionError(
      "this kvdepotd was built without CUDA; build it again with KVDEPOT_CUDA=ON");
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(const std::string& uuid, const Options& /*options*/,
                                                memory::HostPool& /*host_pool*/) {
  return Within("the daemon does not see the GPU " + Quote(uuid), ListGpus().status());
}

}  // namespace kvdepot::transfer
