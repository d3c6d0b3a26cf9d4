#include "server/depot/gpu_survey.h"

#include <spdlog/spdlog.h>

#include <set>

#include "server/transfer/device.h"

namespace kvdepot::depot {

std::vector<int> GpuSurvey::Run() {
  if (const absl::Status usable = transfer::CheckGpusAreUsable(); !usable.ok()) {
    spdlog::error("{}", MessageOf(usable));
    const absl::MutexLock lock(&mutex_);
    warning_ = MessageOf(usable);
    return {};
  }
  const absl::StatusOr<std::vector<transfer::DeviceInfo>> gpus = transfer::ListGpus();
  if (!gpus.ok()) {
    spdlog::info("no GPU, so only host memory is served ({})", MessageOf(gpus.status()));
    return {};
  }
  std::set<int> nodes;
  for (const transfer::DeviceInfo& gpu : *gpus) {
    spdlog::info("found {} ({})", gpu.name, gpu.uuid);
    nodes.insert(gpu.numa_node);
  }
  return {nodes.begin(), nodes.end()};
}

}  // namespace kvdepot::depot
