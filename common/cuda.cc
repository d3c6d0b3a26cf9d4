#include "common/cuda.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string_view>

namespace kvdepot::cuda {
namespace {

// Not cudaErrorUnknown, which a worker's bad handle can cause.
constexpr std::array kFatalErrors = {cudaErrorAssert,
                                     cudaErrorContained,
                                     cudaErrorECCUncorrectable,
                                     cudaErrorExternalDevice,
                                     cudaErrorHardwareStackError,
                                     cudaErrorIllegalAddress,
                                     cudaErrorIllegalInstruction,
                                     cudaErrorInvalidAddressSpace,
                                     cudaErrorInvalidPc,
                                     cudaErrorLaunchFailure,
                                     cudaErrorLaunchTimeout,
                                     cudaErrorMisalignedAddress,
                                     cudaErrorMpsClientTerminated,
                                     cudaErrorNvlinkUncorrectable};

std::atomic<void (*)(const absl::Status&)>& FatalErrorHandler() {
  static std::atomic<void (*)(const absl::Status&)> handler;
  return handler;
}

// The runtime and the driver number these errors alike.
absl::Status Failure(int error, std::string_view call, const char* reason) {
  absl::Status status(error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                                         : absl::StatusCode::kInternal,
                      fmt::format("{} failed: {}", call.substr(0, call.find('(')), reason));
  const auto handler = FatalErrorHandler().load();
  if (handler != nullptr && std::ranges::count(kFatalErrors, error) > 0) handler(status);
  return status;
}

}  // namespace

absl::Status Check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  (void)cudaGetLastError();  // Clears it, or the next launch would report it again.
  if (error == cudaErrorInsufficientDriver) {
    return Failure(error, call, "there is no NVIDIA driver, or it is too old for this build");
  }
  return Failure(error, call, cudaGetErrorString(error));
}

absl::Status Check(CUresult error, const char* call) {
  if (error == CUDA_SUCCESS) return absl::OkStatus();
  const char* reason = "no NVIDIA driver provides it";
  if (void* describe = FindInDriver("cuGetErrorString")) {
    (void)reinterpret_cast<decltype(&cuGetErrorString)>(describe)(error, &reason);
  }
  return Failure(error, call, reason != nullptr ? reason : "unknown");
}

void OnFatalError(void (*handler)(const absl::Status& error)) { FatalErrorHandler() = handler; }

void* FindInDriver(const char* function) {
  constexpr unsigned kInterfaceVersion = 12080;
  void* entry = nullptr;
  if (cudaGetDriverEntryPointByVersion(function, &entry, kInterfaceVersion, cudaEnableDefault,
                                       nullptr) != cudaSuccess) {
    (void)cudaGetLastError();
  }
  return entry;
}

absl::StatusOr<std::string> UuidOf(int device) {
  cudaDeviceProp properties{};
  KVD_CUDA(cudaGetDeviceProperties(&properties, device));
  const std::string hex = absl::BytesToHexString({properties.uuid.bytes, sizeof properties.uuid});
  return fmt::format("GPU-{}-{}-{}-{}-{}", hex.substr(0, 8), hex.substr(8, 4), hex.substr(12, 4),
                     hex.substr(16, 4), hex.substr(20));
}

absl::StatusOr<Stream> MakeStream(int priority) {
  cudaStream_t stream = nullptr;
  KVD_CUDA(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority));
  return Stream(stream);
}

absl::StatusOr<Event> MakeEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  KVD_CUDA(cudaEventCreateWithFlags(&event, flags));
  return Event(event);
}

absl::StatusOr<DeviceMemory> Allocate(size_t bytes) {
  void* memory = nullptr;
  KVD_CUDA(cudaMalloc(&memory, bytes));
  return DeviceMemory(static_cast<std::byte*>(memory));
}

absl::StatusOr<PinnedMemory> AllocatePinned(size_t bytes) {
  void* memory = nullptr;
  KVD_CUDA(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault));
  return PinnedMemory(static_cast<std::byte*>(memory));
}

}  // namespace kvdepot::cuda
