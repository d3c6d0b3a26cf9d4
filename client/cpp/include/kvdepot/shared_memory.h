#pragma once

#include <absl/status/statusor.h>

#include <cstddef>
#include <memory>
#include <span>

namespace kvdepot {

// Host memory that the daemon can map: where a worker without a GPU keeps its KV. Copies share the
// memory, which lives until the last of them is gone.
class SharedMemory {
 public:
  // Zeroed, and aligned to a page.
  static absl::StatusOr<SharedMemory> Create(size_t bytes);

  std::span<std::byte> bytes() const;
  int descriptor() const;

 private:
  struct Mapping;

  explicit SharedMemory(std::shared_ptr<const Mapping> mapping) : mapping_(std::move(mapping)) {}

  std::shared_ptr<const Mapping> mapping_;
};

}  // namespace kvdepot
