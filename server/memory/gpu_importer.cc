#include "server/memory/gpu_importer.h"

#include <unistd.h>

#include <cstring>

#include "common/cuda.h"
#include "common/limits.h"

namespace kvdepot::memory {
namespace {

// An address range, and the allocations mapped into it so far.
class VmmMapping {
 public:
  VmmMapping(int ordinal, CUdeviceptr start, uint64_t bytes)
      : ordinal_(ordinal), start_(start), bytes_(bytes) {}
  VmmMapping(const VmmMapping&) = delete;
  VmmMapping& operator=(const VmmMapping&) = delete;
  ~VmmMapping() {
    (void)cudaSetDevice(ordinal_);
    if (mapped_ > 0) KVD_DRIVER(cuMemUnmap, start_, mapped_).IgnoreError();
    KVD_DRIVER(cuMemAddressFree, start_, bytes_).IgnoreError();
  }

  // Fails if the allocation is smaller than the worker claims.
  absl::Status Append(const VmmExport::Allocation& allocation) {
    CUmemGenericAllocationHandle handle = 0;
    KVD_RETURN_IF_ERROR(KVD_DRIVER(cuMemImportFromShareableHandle, &handle,
                                   cuda::PointerTo(allocation.descriptor),
                                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    absl::Status status = KVD_DRIVER(cuMemMap, start_ + mapped_, allocation.bytes, 0, handle, 0);
    if (status.ok()) mapped_ += allocation.bytes;
    status.Update(KVD_DRIVER(cuMemRelease, handle));  // The mapping keeps the memory.
    return status;
  }

 private:
  const int ordinal_;
  const CUdeviceptr start_;
  const uint64_t bytes_;
  uint64_t mapped_ = 0;
};

// Running out of memory is the machine's fault; anything else is the request's.
absl::Status Refuse(const absl::Status& cause, const std::string& field, const std::string& fix) {
  return {absl::IsResourceExhausted(cause) ? cause.code() : absl::StatusCode::kInvalidArgument,
          fmt::format("{}: {}; {}", field, MessageOf(cause), fix)};
}

}  // namespace

absl::StatusOr<Region> GpuImporter::Import(const IpcExport& exported) {
  cudaIpcMemHandle_t handle{};
  if (exported.handle.size() != sizeof handle) {
    return InvalidArgument("cuda_ipc.handle has {} bytes; cudaIpcGetMemHandle gives {}",
                           exported.handle.size(), sizeof handle);
  }
  std::memcpy(&handle, exported.handle.data(), sizeof handle);

  std::erase_if(opened_, [](const auto& entry) { return entry.second.closing.expired(); });
  if (const auto old = opened_.find(exported.handle);
      old != opened_.end() && old->second.buffer_id != exported.buffer_id) {
    return absl::UnavailableError(
        "cuda_ipc.handle is still mapped for an earlier allocation; detach that one and try again");
  }

  KVD_CUDA(cudaSetDevice(ordinal_));
  void* pointer = nullptr;
  if (const absl::Status status =
          cuda::Check(cudaIpcOpenMemHandle(&pointer, handle, cudaIpcMemLazyEnablePeerAccess),
                      "cudaIpcOpenMemHandle");
      !status.ok()) {
    return Refuse(
        status, "cuda_ipc.handle",
        fmt::format(
            "it must come from live cudaMalloc memory on this GPU, in a process whose PID is "
            "not {}, as the daemon's is (in containers, share the PID namespace, or start the "
            "worker under an init)",
            getpid()));
  }
  auto closing = std::make_shared<bool>();
  opened_.emplace(exported.handle, Opened{exported.buffer_id, closing});
  Region region{
      .start = {static_cast<std::byte*>(pointer),
                [ordinal = ordinal_, closing](void* start) mutable {
                  (void)cudaSetDevice(ordinal);
                  cuda::Check(cudaIpcCloseMemHandle(start), "cudaIpcCloseMemHandle").IgnoreError();
                  closing.reset();
                }}};

  CUdeviceptr base = 0;
  size_t bytes = 0;
  KVD_RETURN_IF_ERROR(KVD_DRIVER(cuMemGetAddressRange, &base, &bytes, cuda::AddressOf(pointer)));
  region.bytes = base + bytes - cuda::AddressOf(pointer);
  return region;
}

absl::StatusOr<Region> GpuImporter::Import(const VmmExport& exported) const {
  constexpr uint64_t kLargest = 1024 * kGiB;
  constexpr const char* kFix = "give each allocation's exported descriptor and whole size";
  uint64_t bytes = 0;
  for (const VmmExport::Allocation& allocation : exported.allocations) {
    bytes += std::min(allocation.bytes, kLargest + 1);
  }
  if (bytes == 0 || bytes > kLargest) {
    return InvalidArgument("cuda_vmm.allocations must add up to between 1 byte and 1 TiB");
  }

  KVD_CUDA(cudaSetDevice(ordinal_));
  CUdeviceptr start = 0;
  if (const absl::Status status = KVD_DRIVER(cuMemAddressReserve, &start, bytes, 0, 0, 0);
      !status.ok()) {
    return Refuse(status, "cuda_vmm.allocations", kFix);
  }
  const auto mapping = std::make_shared<VmmMapping>(ordinal_, start, bytes);
  for (size_t i = 0; i < exported.allocations.size(); ++i) {
    if (const absl::Status status = mapping->Append(exported.allocations[i]); !status.ok()) {
      return Refuse(status, fmt::format("cuda_vmm.allocations[{}]", i), kFix);
    }
  }
  const CUmemAccessDesc access{.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal_},
                               .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  KVD_RETURN_IF_ERROR(KVD_DRIVER(cuMemSetAccess, start, bytes, &access, 1));
  return Region{.start = {mapping, cuda::PointerTo(start)}, .bytes = bytes};
}

}  // namespace kvdepot::memory
