#include <spdlog/spdlog.h>

#include "common/cuda.h"
#include "common/text.h"
#include "server/memory/gpu.h"
#include "server/memory/gpu_importer.h"
#include "server/transfer/device.h"
#include "server/transfer/gpu_copier.h"

namespace kvdepot::transfer {
namespace {

DeviceInfo InfoOf(const memory::Gpu& gpu, uint64_t pool_bytes) {
  return {gpu.uuid, gpu.name, gpu.numa_node, pool_bytes, gpu.shareable, gpu.driver_version};
}

class GpuDevice final : public Device {
 public:
  GpuDevice(const memory::Gpu& gpu, memory::GpuPool pool, cuda::Stream reads,
            std::unique_ptr<Copier> loads, std::unique_ptr<Copier> stores)
      : Device(InfoOf(gpu, pool.bytes), std::move(loads), std::move(stores)),
        ordinal_(gpu.ordinal),
        pool_(std::move(pool)),
        reads_(std::move(reads)),
        importer_(gpu.ordinal) {}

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
  const memory::GpuPool pool_;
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
  KVD_ASSIGN_OR_RETURN(const memory::Gpu gpu, memory::FindGpu(uuid));
  KVD_ASSIGN_OR_RETURN(memory::GpuPool pool, memory::OpenGpuPool(gpu, options.gpu_pool_bytes));
  if (pool.bytes < options.gpu_pool_bytes) {
    spdlog::warn("{} is nearly full, so its GPU pool is {} and not {}; small pages may be slower",
                 gpu.uuid, FormatBytes(pool.bytes), FormatBytes(options.gpu_pool_bytes));
  }
  const std::span<std::byte> staging(pool.memory.get(), pool.bytes / kMiB * kMiB);
  KVD_ASSIGN_OR_RETURN(auto loads, MakeGpuCopier(gpu.ordinal, Direction::kScatter, options.path,
                                                 staging.first(staging.size() / 2)));
  KVD_ASSIGN_OR_RETURN(auto stores, MakeGpuCopier(gpu.ordinal, Direction::kGather, options.path,
                                                  staging.last(staging.size() / 2)));
  KVD_ASSIGN_OR_RETURN(cuda::Stream reads, cuda::MakeStream());
  KVD_RETURN_IF_ERROR(
      host_pool.PinWith([gpu](memory::Extent extent) { return PinHostMemory(gpu, extent); }));
  return std::make_unique<GpuDevice>(gpu, std::move(pool), std::move(reads), std::move(loads),
                                     std::move(stores));
}

}  // namespace kvdepot::transfer
