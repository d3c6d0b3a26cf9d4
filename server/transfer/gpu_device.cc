#include <spdlog/spdlog.h>

#include "common/cuda.h"
#include "common/text.h"
#include "server/memory/gpu.h"
#include "server/memory/gpu_importer.h"
#include "server/transfer/device.h"
#include "server/transfer/fatal.h"
#include "server/transfer/gpu_copier.h"

namespace kvdepot::transfer {
namespace {

DeviceInfo InfoOf(const memory::Gpu& gpu, uint64_t staging_bytes) {
  return {gpu.uuid, gpu.name, gpu.numa_node, staging_bytes, gpu.shareable, gpu.driver_version};
}

struct GpuResources {
  memory::GpuPool staging;
  cuda::DeviceMemory cache;
  std::unique_ptr<WorkerProbe> probe;
};

absl::StatusOr<std::shared_ptr<GpuResources>> TakeResources(const memory::Gpu& gpu,
                                                            const Options& options) {
  auto taken = std::make_shared<GpuResources>();
  KVD_ASSIGN_OR_RETURN(taken->staging, memory::OpenGpuPool(gpu, options.gpu_staging_bytes));
  if (taken->staging.bytes < options.gpu_staging_bytes) {
    spdlog::warn("{} is nearly full, so its GPU pool is {} and not {}; small pages may be slower",
                 gpu.uuid, FormatBytes(taken->staging.bytes),
                 FormatBytes(options.gpu_staging_bytes));
  }
  KVD_ASSIGN_OR_RETURN(taken->probe, WorkerProbe::Create(gpu.ordinal));
  if (options.gpu_cache_bytes == 0) return taken;
  if (absl::StatusOr<cuda::DeviceMemory> cache = cuda::Allocate(options.gpu_cache_bytes);
      cache.ok()) {
    taken->cache = *std::move(cache);
  } else {
    spdlog::warn(
        "{} has no room for a GPU cache of {}, and goes without ({}); lower gpu_pool.cache_size, "
        "or list the GPU in gpu_pool.reserve and start the daemon first",
        gpu.uuid, FormatBytes(options.gpu_cache_bytes), MessageOf(cache.status()));
  }
  return taken;
}

class GpuDevice final : public Device {
 public:
  GpuDevice(Parts parts, int ordinal, cuda::Stream reads)
      : Device(std::move(parts)), ordinal_(ordinal), reads_(std::move(reads)), importer_(ordinal) {}

  absl::StatusOr<memory::Region> Import(const memory::Export& exported) override {
    if (const auto* ipc = std::get_if<memory::IpcExport>(&exported)) return importer_.Import(*ipc);
    return importer_.Import(std::get<memory::VmmExport>(exported));
  }

  absl::Status Read(const std::byte* from, std::span<std::byte> to) override {
    KVD_CUDA(cudaSetDevice(ordinal_));
    KVD_CUDA(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, reads_.get()));
    KVD_CUDA(cudaStreamSynchronize(reads_.get()));
    return absl::OkStatus();
  }

 private:
  const int ordinal_;
  const cuda::Stream reads_;
  memory::GpuImporter importer_;
};

}  // namespace

absl::StatusOr<std::vector<DeviceInfo>> ListGpus() {
  KVD_ASSIGN_OR_RETURN(const std::vector<memory::Gpu> gpus, memory::VisibleGpus());
  std::vector<DeviceInfo> infos;
  infos.reserve(gpus.size());
  for (const memory::Gpu& gpu : gpus) infos.push_back(InfoOf(gpu, 0));
  return infos;
}

absl::StatusOr<std::unique_ptr<Device>> OpenGpu(const std::string& uuid, const Options& options,
                                                memory::HostPool& host_pool) {
  cuda::OnFatalError(ExitAfter);
  KVD_ASSIGN_OR_RETURN(const memory::Gpu gpu, memory::FindGpu(uuid));
  KVD_ASSIGN_OR_RETURN(const std::shared_ptr<GpuResources> resources, TakeResources(gpu, options));
  const memory::GpuPool& pool = resources->staging;
  const memory::Extent staging(pool.memory.get(), pool.bytes / kMiB * kMiB);
  const auto make_copier = [&](Direction direction, memory::Extent share) {
    return MakeGpuCopier({gpu.ordinal, direction, options.path, resources->probe.get(), share});
  };
  Device::Parts parts{.info = InfoOf(gpu, pool.bytes),
                      .resources = resources,
                      .thread_name = fmt::format("executor-gpu{}", gpu.ordinal)};
  KVD_ASSIGN_OR_RETURN(parts.copiers.loads,
                       make_copier(Direction::kScatter, staging.first(staging.size() / 2)));
  KVD_ASSIGN_OR_RETURN(parts.copiers.stores,
                       make_copier(Direction::kGather, staging.last(staging.size() / 2)));
  if (resources->cache) {
    parts.cache = {resources->cache.get(), options.gpu_cache_bytes};
    KVD_ASSIGN_OR_RETURN(parts.copiers.write_backs, make_copier(Direction::kGather, {}));
  }
  KVD_ASSIGN_OR_RETURN(cuda::Stream reads, cuda::MakeStream());
  host_pool.PinWith(
      {std::bind_front(memory::PinHostMemory, gpu), std::bind_front(memory::UnpinHostMemory, gpu)});
  return std::make_unique<GpuDevice>(std::move(parts), gpu.ordinal, std::move(reads));
}

}  // namespace kvdepot::transfer
