#pragma once

#include <filesystem>

#include "common/hash.h"

namespace kvdepot::harness {

// A new path on tmpfs, for a pool that outlives its daemon. It is removed on destruction.
class MemoryFolder {
 public:
  MemoryFolder() = default;
  MemoryFolder(const MemoryFolder&) = delete;
  MemoryFolder& operator=(const MemoryFolder&) = delete;
  ~MemoryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  const std::filesystem::path path_ = "/dev/shm/kvdepot-" + HexOf(RandomKey());
};

}  // namespace kvdepot::harness
