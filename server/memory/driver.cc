#include "server/memory/driver.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>

namespace kvdepot::memory {
namespace {

// The daemon uses calls of this version. Later ones of the same major version add none that it
// needs.
constexpr int kOldestCuda = 12080;

// The newest CUDA that the driver supports. Unset if its library is missing.
std::optional<int> CudaOfDriver() {
  // It stays loaded, since CUDA is about to use it.
  void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  void* const function = library != nullptr ? dlsym(library, "cuDriverGetVersion") : nullptr;
  int version = 0;
  if (function == nullptr || reinterpret_cast<int (*)(int*)>(function)(&version) != 0) {
    return std::nullopt;
  }
  return version;
}

// A container sees this even if it has not been given the GPUs.
bool IsKernelModuleLoaded() { return access("/sys/module/nvidia", F_OK) == 0; }

std::string NameOfCuda(int version) {
  return fmt::format("CUDA {}.{}", version / 1000, version % 1000 / 10);
}

}  // namespace

bool AreGpusExpected() {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  return IsKernelModuleLoaded() || CudaOfDriver().has_value();
}

absl::Status CheckDriver(int cuda_of_build) {
  const std::optional<int> supported = CudaOfDriver();
  if (!supported) {
    return absl::FailedPreconditionError(
        IsKernelModuleLoaded()
            ? "the NVIDIA driver is loaded, but its libcuda.so.1 is missing; install that, or run "
              "this container under the NVIDIA runtime with its GPUs"
            : "there is no NVIDIA driver");
  }
  const bool is_cuda_12 = cuda_of_build / 1000 == 12;
  if (*supported >= (is_cuda_12 ? kOldestCuda : cuda_of_build / 1000 * 1000)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(fmt::format(
      "the NVIDIA driver supports {}, but kvdepotd was built with {}; install driver {} or later{}",
      NameOfCuda(*supported), NameOfCuda(cuda_of_build), is_cuda_12 ? 570 : 580,
      is_cuda_12 ? "" : ", or use a build with CUDA 12.8, which needs driver 570"));
}

}  // namespace kvdepot::memory
