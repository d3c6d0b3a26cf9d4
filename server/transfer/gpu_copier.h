#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>

#include "server/transfer/copier.h"
#include "server/transfer/options.h"

namespace kvdepot::transfer {

// A copier with its own streams on the calling thread's GPU, which is `ordinal`. It stages through
// `staging`, its share of the GPU pool. Only built with the CUDA Toolkit.
absl::StatusOr<std::unique_ptr<Copier>> MakeGpuCopier(int ordinal, Direction direction, Path path,
                                                      std::span<std::byte> staging);

}  // namespace kvdepot::transfer
