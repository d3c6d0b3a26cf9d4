// A worker's memory, mapped into the daemon.

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <variant>
#include <vector>

namespace kvdepot::memory {

// What a worker exports. The descriptors are borrowed.
struct MemfdExport {
  int descriptor = -1;
};
struct IpcExport {
  std::string gpu_uuid;
  std::string handle;
  uint64_t buffer_id = 0;
};
struct VmmExport {
  struct Allocation {
    int descriptor = -1;
    uint64_t bytes = 0;
  };
  std::string gpu_uuid;
  std::vector<Allocation> allocations;
};
using Export = std::variant<MemfdExport, IpcExport, VmmExport>;

// Empty for host memory.
std::string GpuOf(const Export& exported);

// The memory stays valid, even after the worker has died, until the last copy of this is gone.
struct Region {
  std::shared_ptr<std::byte> start;
  uint64_t bytes = 0;  // As the kernel or the driver gives it, not as the worker claims.

  // The address of `length` bytes at `offset`, if they lie inside.
  absl::StatusOr<std::byte*> Resolve(uint64_t offset, uint64_t length) const;
};

// Seals the memfd against shrinking, so that no access can fault, and maps all of it.
absl::StatusOr<Region> MapMemfd(const MemfdExport& exported);

}  // namespace kvdepot::memory
