#pragma once

#include <map>

#include "server/memory/region.h"

namespace kvdepot::memory {

// Maps workers' memory on one GPU. Only built with the CUDA Toolkit. Not thread-safe, but the
// regions may be dropped on any thread.
class GpuImporter {
 public:
  explicit GpuImporter(int ordinal) : ordinal_(ordinal) {}

  absl::StatusOr<Region> Import(const IpcExport& exported);
  absl::StatusOr<Region> Import(const VmmExport& exported) const;

 private:
  struct Opened {
    uint64_t buffer_id;
    std::weak_ptr<void> closing;  // Expires once the handle has been closed.
  };

  const int ordinal_;
  // CUDA answers a second open of a handle with the first mapping, even if the worker has since
  // freed that memory and been given the same handle for other memory.
  std::multimap<std::string, Opened> opened_;
};

}  // namespace kvdepot::memory
