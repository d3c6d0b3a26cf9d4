// Memory for a pretend worker, on either back end.

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>

#include "kvdepot/client.h"

namespace kvdepot::harness {

enum class Backend { kCpu, kCuda };

inline const char* NameOf(Backend backend) { return backend == Backend::kCuda ? "cuda" : "cpu"; }

// The name of the first GPU, or why there is none. Creates no context.
absl::StatusOr<std::string> FindGpu();

// "cpu", "cuda", or "auto" for the GPU if there is one.
absl::StatusOr<Backend> ChooseBackend(const std::string& name);

class WorkerMemory {
 public:
  static absl::StatusOr<std::unique_ptr<WorkerMemory>> Create(Backend backend, size_t bytes);
  virtual ~WorkerMemory() = default;

  // For a GPU, device addresses.
  virtual std::span<std::byte> bytes() const = 0;

  // All three return when they have ended.
  virtual absl::Status Set(uint8_t every_byte) = 0;
  virtual absl::Status Write(size_t offset, std::span<const std::byte> from) = 0;
  virtual absl::Status Read(size_t offset, std::span<std::byte> to) const = 0;

  // Tells a client what it needs in order to export the memory.
  virtual void AddTo(ClientOptions& /*options*/) const {}
};

// From cudaMalloc.
absl::StatusOr<std::unique_ptr<WorkerMemory>> AllocateOnGpu(size_t bytes);

}  // namespace kvdepot::harness
