#include "server/memory/gpu.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <dlfcn.h>

#include <array>
#include <fstream>
#include <optional>

#include "common/limits.h"
#include "common/text.h"
#include "server/memory/allocator.h"
#include "server/memory/budget.h"
#include "server/memory/driver.h"

namespace kvdepot::memory {
namespace {

constexpr uint64_t kSmallestPool = 8 * kMiB;

int NumaNodeOf(int ordinal) {
  std::array<char, 32> bus_id{};
  int node = kAnyNode;
  if (cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), ordinal) == cudaSuccess) {
    std::ifstream("/sys/bus/pci/devices/" + absl::AsciiStrToLower(bus_id.data()) + "/numa_node") >>
        node;
  }
  return node;
}

// Asks the driver's management library, because CUDA cannot tell without a context.
std::optional<uint64_t> FreeBytesOf(const Gpu& gpu) {
  void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE);
  if (library == nullptr) return std::nullopt;
  const absl::Cleanup unload = [library] { dlclose(library); };
  const auto call = [library](const char* name, auto... arguments) {
    auto* const function = reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(library, name));
    return function != nullptr && function(arguments...) == 0;
  };
  if (!call("nvmlInit_v2")) return std::nullopt;
  const absl::Cleanup shut_down = [&call] { call("nvmlShutdown"); };
  void* device = nullptr;
  struct {
    uint64_t total, free, used;
  } memory{};
  if (!call("nvmlDeviceGetHandleByUUID", gpu.uuid.c_str(), &device) ||
      !call("nvmlDeviceGetMemoryInfo", device, &memory)) {
    return std::nullopt;
  }
  return memory.free;
}

absl::Status TooFull(const Gpu& gpu, uint64_t needed) {
  const std::optional<uint64_t> free = FreeBytesOf(gpu);
  return absl::ResourceExhaustedError(fmt::format(
      "{} is nearly full: the daemon needs about {} and {} is free; leave it that much, or list "
      "the GPU in gpu_pool.reserve and start the daemon first",
      gpu.uuid, FormatBytes(needed), free ? FormatBytes(*free) : "less"));
}

}  // namespace

absl::StatusOr<std::vector<Gpu>> VisibleGpus() {
  KVD_RETURN_IF_ERROR(CheckDriver(CUDART_VERSION));
  int count = 0;
  KVD_CUDA(cudaGetDeviceCount(&count));
  int driver_version = 0;
  KVD_CUDA(cudaDriverGetVersion(&driver_version));
  std::vector<Gpu> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    KVD_CUDA(cudaGetDeviceProperties(&properties, ordinal));
    KVD_ASSIGN_OR_RETURN(std::string uuid, cuda::UuidOf(ordinal));
    int mode = 0;
    KVD_CUDA(cudaDeviceGetAttribute(&mode, cudaDevAttrComputeMode, ordinal));
    gpus.push_back({ordinal, std::move(uuid), properties.name, NumaNodeOf(ordinal),
                    mode == cudaComputeModeDefault, driver_version});
  }
  return gpus;
}

absl::StatusOr<Gpu> FindGpu(const std::string& uuid) {
  const absl::StatusOr<std::vector<Gpu>> gpus = VisibleGpus();
  std::string seen = gpus.ok() ? "it sees" : MessageOf(gpus.status());
  for (const Gpu& gpu : gpus.value_or(std::vector<Gpu>())) {
    if (gpu.uuid == uuid) return gpu;
    seen += " " + gpu.uuid;
  }
  return absl::FailedPreconditionError(fmt::format(
      "the daemon does not see the GPU {} ({}); give its container that GPU, and check its "
      "CUDA_VISIBLE_DEVICES",
      Quote(uuid), seen));
}

absl::StatusOr<GpuPool> OpenGpuPool(const Gpu& gpu, uint64_t bytes) {
  const absl::Status context = cuda::Check(cudaSetDevice(gpu.ordinal), "cudaSetDevice");
  if (absl::IsResourceExhausted(context)) return TooFull(gpu, kContextBytes + kSmallestPool);
  KVD_RETURN_IF_ERROR(
      Within("cannot use " + gpu.uuid + " (its compute mode must be Default)", context));
  // By default CUDA sets aside 1 KiB of stack for every thread that the GPU can run, which is over
  // 250 MiB. It makes more room by itself for a kernel that needs some.
  KVD_CUDA(cudaDeviceSetLimit(cudaLimitStackSize, 0));

  for (; bytes >= kSmallestPool; bytes /= 2) {
    absl::StatusOr<cuda::DeviceMemory> memory = cuda::Allocate(bytes);
    if (memory.ok()) return GpuPool{*std::move(memory), bytes};
    if (!absl::IsResourceExhausted(memory.status())) return memory.status();
  }
  return TooFull(gpu, 2 * bytes);
}

absl::Status PinHostMemory(const Gpu& gpu, Extent extent) {
  KVD_CUDA(cudaSetDevice(gpu.ordinal));
  return Within(
      "cannot pin the host pool (lower host_pool.size, or free some GPU memory)",
      cuda::Check(cudaHostRegister(extent.data(), extent.size(), cudaHostRegisterPortable),
                  "cudaHostRegister"));
}

absl::Status UnpinHostMemory(const Gpu& gpu, Extent extent) {
  KVD_CUDA(cudaSetDevice(gpu.ordinal));
  KVD_CUDA(cudaHostUnregister(extent.data()));
  return absl::OkStatus();
}

}  // namespace kvdepot::memory
