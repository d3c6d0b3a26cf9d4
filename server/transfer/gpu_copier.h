// Only built with the CUDA Toolkit.

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>

#include "server/transfer/copier.h"
#include "server/transfer/options.h"
#include "server/transfer/worker_probe.h"

namespace kvdepot::transfer {

struct GpuCopierOptions {
  int ordinal = 0;  // The calling thread's GPU.
  Direction direction = Direction::kScatter;
  Path path = Path::kAuto;
  // Both must outlive the copier. One that only writes back needs no staging.
  WorkerProbe* probe = nullptr;
  std::span<std::byte> staging;
};

// A copier with streams of its own.
absl::StatusOr<std::unique_ptr<Copier>> MakeGpuCopier(const GpuCopierOptions& options);

}  // namespace kvdepot::transfer
