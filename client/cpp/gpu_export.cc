#include "client/cpp/gpu_export.h"

#include <absl/synchronization/mutex.h>

#include <algorithm>
#include <map>

#include "common/cuda.h"

namespace kvdepot::client {
namespace {

// The size of each allocation, by its address.
using Allocations = std::map<CUdeviceptr, size_t>;

// Runs `work` in a GPU's context, and leaves the engine's thread on the GPU that it was on.
template <typename Work>
auto OnDevice(int device, Work work) -> decltype(work()) {
  CUcontext before = nullptr;
  KVD_RETURN_IF_ERROR(KVD_DRIVER(cuCtxGetCurrent, &before));
  KVD_CUDA(cudaSetDevice(device));
  auto result = work();
  if (before != nullptr) KVD_RETURN_IF_ERROR(KVD_DRIVER(cuCtxSetCurrent, before));
  return result;
}

class CudaSignal final : public StreamSignal {
 public:
  CudaSignal(int device, SharedMemory words) : device_(device), words_(std::move(words)) {}
  ~CudaSignal() override {
    if (on_device_ == nullptr) return;
    OnDevice(device_, [this] {
      return cuda::Check(cudaHostUnregister(words_.bytes().data()), "cudaHostUnregister");
    }).IgnoreError();
  }

  absl::Status Register() {
    KVD_CUDA(
        cudaHostRegister(words_.bytes().data(), words_.bytes().size(), cudaHostRegisterMapped));
    KVD_CUDA(cudaHostGetDevicePointer(&on_device_, words_.bytes().data(), 0));
    return absl::OkStatus();
  }

  absl::Status Write(CUstream_st* stream, std::atomic<uint32_t>& word, uint32_t value) override {
    return OnDevice(device_, [&] {
      return KVD_DRIVER(cuStreamWriteValue32, stream, DeviceAddressOf(word), value,
                        CU_STREAM_WRITE_VALUE_DEFAULT);
    });
  }

  absl::Status Wait(CUstream_st* stream, std::atomic<uint32_t>& word, uint32_t value) override {
    return OnDevice(device_, [&]() -> absl::Status {
      const absl::MutexLock lock(&mutex_);
      if (!last_waits_.contains(stream)) {
        KVD_ASSIGN_OR_RETURN(last_waits_[stream], cuda::MakeEvent());
      }
      KVD_RETURN_IF_ERROR(KVD_DRIVER(cuStreamWaitValue32, stream, DeviceAddressOf(word), value,
                                     CU_STREAM_WAIT_VALUE_GEQ));
      KVD_CUDA(cudaEventRecord(last_waits_[stream].get(), stream));
      return absl::OkStatus();
    });
  }

  bool IsAwaited() const override {
    const absl::MutexLock lock(&mutex_);
    return std::ranges::any_of(last_waits_, [](const auto& wait) {
      return cudaEventQuery(wait.second.get()) == cudaErrorNotReady;
    });
  }

 private:
  CUdeviceptr DeviceAddressOf(const std::atomic<uint32_t>& word) const {
    return cuda::AddressOf(on_device_) + cuda::AddressOf(&word) -
           cuda::AddressOf(words_.bytes().data());
  }

  const int device_;
  const SharedMemory words_;
  void* on_device_ = nullptr;

  mutable absl::Mutex mutex_;
  std::map<CUstream_st*, cuda::Event> last_waits_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<int> DeviceOf(std::span<const Bytes> ranges) {
  int device = -1;
  for (const Bytes range : ranges) {
    cudaPointerAttributes attributes{};
    const absl::Status status = cuda::Check(cudaPointerGetAttributes(&attributes, range.data()),
                                            "cudaPointerGetAttributes");
    if (!status.ok()) return absl::InvalidArgumentError(status.message());
    if (attributes.type != cudaMemoryTypeDevice) {
      return InvalidArgument("it is not plain GPU memory");
    }
    if (device >= 0 && attributes.device != device) {
      return InvalidArgument("it is on several GPUs; attach each as a rank of its own");
    }
    device = attributes.device;
  }
  return device;
}

absl::StatusOr<Allocations> AllocationsUnder(std::span<const Bytes> ranges) {
  Allocations allocations;
  for (const Bytes range : ranges) {
    const CUdeviceptr end = cuda::AddressOf(range.data()) + range.size();
    for (CUdeviceptr at = cuda::AddressOf(range.data()); at < end;) {
      CUdeviceptr base = 0;
      size_t bytes = 0;
      if (!KVD_DRIVER(cuMemGetAddressRange, &base, &bytes, at).ok()) {
        return InvalidArgument("it overruns its allocation; check its sizes and strides");
      }
      allocations.emplace(base, bytes);
      at = base + bytes;
    }
  }
  return allocations;
}

absl::StatusOr<ExportedRegion> ExportIpc(const std::string& uuid, CUdeviceptr base, size_t bytes) {
  cudaIpcMemHandle_t handle{};
  KVD_CUDA(cudaIpcGetMemHandle(&handle, cuda::PointerTo(base)));
  uint64_t buffer_id = 0;
  KVD_RETURN_IF_ERROR(
      KVD_DRIVER(cuPointerGetAttribute, &buffer_id, CU_POINTER_ATTRIBUTE_BUFFER_ID, base));
  v1::CudaIpcRegion ipc;
  ipc.set_gpu_uuid(uuid);
  ipc.set_handle(&handle, sizeof handle);
  ipc.set_buffer_id(buffer_id);
  return ExportedRegion{{cuda::PointerTo(base), bytes},
                        [ipc](v1::Region& region, DescriptorChannel&) {
                          *region.mutable_cuda_ipc() = ipc;
                          return absl::OkStatus();
                        }};
}

absl::StatusOr<UniqueFd> DescriptorOf(CUdeviceptr allocation) {
  CUmemGenericAllocationHandle handle = 0;
  int fd = -1;
  absl::Status status =
      KVD_DRIVER(cuMemRetainAllocationHandle, &handle, cuda::PointerTo(allocation));
  if (status.ok()) {
    status = KVD_DRIVER(cuMemExportToShareableHandle, &fd, handle,
                        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    status.Update(KVD_DRIVER(cuMemRelease, handle));
  }
  UniqueFd descriptor(fd);
  if (status.ok()) return descriptor;
  return InvalidArgument(
      "it cannot be shared ({}); allocate it with cudaMalloc, or with cuMemCreate and "
      "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
      MessageOf(status));
}

// Descriptors are made anew for each attachment: there can be thousands, and each holds its memory.
ExportedRegion ExportVmm(int device, const std::string& uuid, const Allocations& run) {
  const auto describe = [=](v1::Region& region, DescriptorChannel& channel) {
    return OnDevice(device, [&]() -> absl::Status {
      region.mutable_cuda_vmm()->set_gpu_uuid(uuid);
      for (const auto& [base, bytes] : run) {
        KVD_ASSIGN_OR_RETURN(UniqueFd descriptor, DescriptorOf(base));
        KVD_ASSIGN_OR_RETURN(const uint32_t number, channel.Add(std::move(descriptor)));
        v1::CudaVmmRegion::Allocation& allocation = *region.mutable_cuda_vmm()->add_allocations();
        allocation.set_descriptor_index(number);
        allocation.set_bytes(bytes);
      }
      return absl::OkStatus();
    });
  };
  const CUdeviceptr end = run.rbegin()->first + run.rbegin()->second;
  return {{cuda::PointerTo(run.begin()->first), cuda::PointerTo(end)}, describe};
}

absl::StatusOr<std::vector<ExportedRegion>> ExportAll(int device, const Allocations& allocations) {
  KVD_ASSIGN_OR_RETURN(const std::string uuid, cuda::UuidOf(device));
  std::vector<ExportedRegion> regions;
  std::vector<Allocations> vmm_runs;
  CUdeviceptr run_end = 0;
  for (const auto& [base, bytes] : allocations) {
    int classic = 0;
    KVD_RETURN_IF_ERROR(KVD_DRIVER(cuPointerGetAttribute, &classic,
                                   CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, base));
    if (classic != 0) {
      KVD_ASSIGN_OR_RETURN(regions.emplace_back(), ExportIpc(uuid, base, bytes));
      continue;
    }
    if (base != run_end) {
      KVD_RETURN_IF_ERROR(DescriptorOf(base).status());  // So that the caller sees an error.
      vmm_runs.emplace_back();
    }
    vmm_runs.back().emplace(base, bytes);
    run_end = base + bytes;
  }
  for (const Allocations& run : vmm_runs) regions.push_back(ExportVmm(device, uuid, run));
  return regions;
}

}  // namespace

absl::StatusOr<GpuExport> ExportGpuMemory(std::span<const Bytes> ranges,
                                          const SharedMemory& words) {
  KVD_ASSIGN_OR_RETURN(const int device, DeviceOf(ranges));
  return OnDevice(device, [&]() -> absl::StatusOr<GpuExport> {
    KVD_ASSIGN_OR_RETURN(const Allocations allocations, AllocationsUnder(ranges));
    KVD_ASSIGN_OR_RETURN(std::vector<ExportedRegion> regions, ExportAll(device, allocations));
    auto signal = std::make_unique<CudaSignal>(device, words);
    KVD_RETURN_IF_ERROR(signal->Register());
    return GpuExport{std::move(regions), std::move(signal)};
  });
}

}  // namespace kvdepot::client
