#include "server/depot/devices.h"

#include <spdlog/spdlog.h>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::depot {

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
    const absl::StatusOr<const Opened*> opened = Open(memory::GpuOf(exported));
    if (!opened.ok()) return Within(place, opened.status());
    worker.device = (*opened)->device.get();
    worker.gpu_cache = (*opened)->gpu_cache;
    absl::StatusOr<memory::Region> region = worker.device->Import(exported);
    if (!region.ok()) return Within(place, region.status());
    worker.regions.push_back(*std::move(region));
  }
  return worker;
}

std::vector<Devices::Report> Devices::OpenGpus() const {
  std::vector<Report> reports;
  const absl::MutexLock lock(&gpus_mutex_);
  for (const Opened* gpu : gpus_) {
    Report& report = reports.emplace_back(Report{gpu->device->info()});
    if (gpu->gpu_cache != nullptr) report.cache = gpu->gpu_cache->GetReport();
  }
  return reports;
}

absl::StatusOr<const Devices::Opened*> Devices::Open(const std::string& uuid) {
  if (const auto open = devices_.find(uuid); open != devices_.end()) return &open->second;
  std::unique_ptr<transfer::Device> device;
  if (uuid.empty()) {
    device = transfer::OpenHost(options_);
  } else {
    KVD_ASSIGN_OR_RETURN(device, transfer::OpenGpu(uuid, options_, host_pool_));
    spdlog::info("using {} with a GPU pool of {}", uuid,
                 FormatBytes(device->info().staging_bytes + device->cache().size()));
  }
  Opened& opened = devices_[uuid];
  if (!device->cache().empty()) opened.gpu_cache = &cache_.AddGpuCache(device->cache());
  opened.device = std::move(device);
  const absl::MutexLock lock(&gpus_mutex_);
  if (!uuid.empty() || opened.gpu_cache != nullptr) gpus_.push_back(&opened);
  return &opened;
}

}  // namespace kvdepot::depot
