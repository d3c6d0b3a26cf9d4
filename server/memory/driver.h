// What NVIDIA's driver says of itself. It needs no CUDA Toolkit, so every build can ask.

#pragma once

#include <absl/status/status.h>

namespace kvdepot::memory {

// Whether the machine has the driver, and CUDA_VISIBLE_DEVICES does not hide all GPUs on purpose.
bool AreGpusExpected();

// Fails, with the versions and the fix, unless the driver can run a build with this version of
// CUDA, which is 1000 x major + 10 x minor.
absl::Status CheckDriver(int cuda_of_build);

}  // namespace kvdepot::memory
