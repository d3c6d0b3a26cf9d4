// Checked CUDA calls and RAII for CUDA objects. Only built with the CUDA Toolkit.

#pragma once

#include <absl/status/statusor.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string>
#include <type_traits>

#include "common/status.h"

// Runs a runtime call, and returns from the caller if it fails.
#define KVD_CUDA(call) KVD_RETURN_IF_ERROR(::kvdepot::cuda::Check((call), #call))

// Calls a driver function and gives its status. It is looked up at run time, so that programs
// start on a machine without a driver.
#define KVD_DRIVER(function, ...)                                                                \
  [&] {                                                                                          \
    static auto* const entry =                                                                   \
        reinterpret_cast<decltype(&(function))>(::kvdepot::cuda::FindInDriver(#function));       \
    return ::kvdepot::cuda::Check(entry ? entry(__VA_ARGS__) : CUDA_ERROR_NOT_FOUND, #function); \
  }()

namespace kvdepot::cuda {

// Running out of memory is kResourceExhausted; any other error is kInternal.
absl::Status Check(cudaError_t error, const char* call);
absl::Status Check(CUresult error, const char* call);

// From now on, Check gives `handler` each error that leaves the process's context unusable for
// good.
void OnFatalError(void (*handler)(const absl::Status& error));

// Null if there is no such function, or no driver.
void* FindInDriver(const char* function);

// As `nvidia-smi -L` prints it. Creates no context.
absl::StatusOr<std::string> UuidOf(int device);

template <auto kDestroy>
struct Deleter {
  template <typename T>
  void operator()(T* object) const {
    (void)kDestroy(object);
  }
};
using Stream = std::unique_ptr<std::remove_pointer_t<cudaStream_t>, Deleter<cudaStreamDestroy>>;
using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Deleter<cudaEventDestroy>>;
using DeviceMemory = std::unique_ptr<std::byte, Deleter<cudaFree>>;
using PinnedMemory = std::unique_ptr<std::byte, Deleter<cudaFreeHost>>;

// All on the calling thread's current device. The stream does not wait for the default one.
absl::StatusOr<Stream> MakeStream(int priority = 0);
absl::StatusOr<Event> MakeEvent(unsigned flags = cudaEventDisableTiming);
absl::StatusOr<DeviceMemory> Allocate(size_t bytes);
absl::StatusOr<PinnedMemory> AllocatePinned(size_t bytes);

inline CUdeviceptr AddressOf(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline std::byte* PointerTo(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace kvdepot::cuda
