// Takes the place of the GPU benchmarks in a build without the CUDA Toolkit.

#include "bench/commands.h"
#include "bench/transfer/machine.h"
#include "client/harness/worker_memory.h"

namespace kvdepot::bench {

absl::StatusOr<std::unique_ptr<Machine>> MakeGpuMachine(std::span<std::byte> /*worker*/) {
  return harness::FindGpu().status();
}

Command AddKernels(CLI::App& parent) {
  return {parent.add_subcommand("kernels", "Needs a build with the CUDA Toolkit")->allow_extras(),
          [] { return harness::FindGpu().status(); }};
}

}  // namespace kvdepot::bench
