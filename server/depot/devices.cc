#include "server/depot/devices.h"

#include <spdlog/spdlog.h>

#include <set>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::depot {

std::vector<int> Devices::GpuNodes() {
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

absl::Status Devices::Reserve(std::span<const std::string> uuids) {
  const absl::MutexLock lock(&import_mutex_);
  for (const std::string& uuid : uuids) {
    if (uuid != "all") {
      KVD_RETURN_IF_ERROR(Open(uuid).status());
      continue;
    }
    KVD_ASSIGN_OR_RETURN(const std::vector<transfer::DeviceInfo> gpus, transfer::ListGpus());
    for (const transfer::DeviceInfo& gpu : gpus) KVD_RETURN_IF_ERROR(Open(gpu.uuid).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<WorkerMemory> Devices::Import(std::span<const memory::Export> regions,
                                             std::optional<memory::MemfdExport> control_block) {
  WorkerMemory worker;
  if (control_block) {
    absl::StatusOr<memory::Region> block = memory::MapMemfd(*control_block);
    if (!block.ok()) return Within("control_block", block.status());
    worker.control_block = *std::move(block);
  }
  const absl::MutexLock lock(&import_mutex_);
  for (const memory::Export& exported : regions) {
    const std::string place = fmt::format("regions[{}]", worker.regions.size());
    if (memory::GpuOf(exported) != memory::GpuOf(regions.front())) {
      return InvalidArgument("{} and regions[0] are on different devices; attach each as a rank",
                             place);
    }
    const absl::StatusOr<transfer::Device*> device = Open(memory::GpuOf(exported));
    if (!device.ok()) return Within(place, device.status());
    absl::StatusOr<memory::Region> region = (*device)->Import(exported);
    if (!region.ok()) return Within(place, region.status());
    worker.device = *device;
    worker.regions.push_back(*std::move(region));
  }
  return worker;
}

std::vector<transfer::DeviceInfo> Devices::OpenGpus() const {
  const absl::MutexLock lock(&gpus_mutex_);
  return gpus_;
}

absl::StatusOr<transfer::Device*> Devices::Open(const std::string& uuid) {
  if (const auto open = devices_.find(uuid); open != devices_.end()) return open->second.get();
  if (uuid.empty()) return (devices_[uuid] = transfer::OpenHost(options_)).get();

  KVD_ASSIGN_OR_RETURN(auto gpu, transfer::OpenGpu(uuid, options_, host_pool_));
  spdlog::info("using {} with a GPU pool of {}", uuid, FormatBytes(gpu->info().pool_bytes));
  const absl::MutexLock lock(&gpus_mutex_);
  gpus_.push_back(gpu->info());
  return (devices_[uuid] = std::move(gpu)).get();
}

}  // namespace kvdepot::depot
