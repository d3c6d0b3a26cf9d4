// The two back ends: host memory, and a GPU.

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/status.h"
#include "server/memory/driver.h"
#include "server/memory/host_pool.h"
#include "server/memory/region.h"
#include "server/transfer/executor.h"
#include "server/transfer/options.h"

namespace kvdepot::transfer {

struct DeviceInfo {
  std::string uuid;  // Empty for the host.
  std::string name;
  int numa_node = memory::kAnyNode;
  uint64_t staging_bytes = 0;
  bool shareable = true;   // Its compute mode lets two processes use it.
  int driver_version = 0;  // The CUDA version that its driver supports: 1000 x major + 10 x minor.
};

// Where a worker's memory is, and the executor that copies to and from it.
class Device {
 public:
  struct Parts {
    DeviceInfo info;
    std::shared_ptr<void> resources;  // What the rest refers to.
    memory::Extent cache;             // The GPU cache's memory; empty if there is none.
    std::string thread_name;
    Executor::Copiers copiers;
  };

  explicit Device(Parts parts)
      : info_(std::move(parts.info)),
        resources_(std::move(parts.resources)),
        cache_(parts.cache),
        executor_(std::move(parts.thread_name), std::move(parts.copiers)) {}
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }
  memory::Extent cache() const { return cache_; }
  Executor& executor() { return executor_; }

  // Requires memory of this device, and one caller at a time. May be slow.
  virtual absl::StatusOr<memory::Region> Import(const memory::Export& exported) = 0;

  // Copies from an imported region, and waits for it.
  virtual absl::Status Read(const std::byte* from, std::span<std::byte> to) = 0;

 private:
  const DeviceInfo info_;
  const std::shared_ptr<void> resources_;
  const memory::Extent cache_;
  Executor executor_;
};

// With Path::kStaged it has a stand-in for a GPU cache, so that one can be tested anywhere.
std::unique_ptr<Device> OpenHost(const Options& options);

// Creates a context on the GPU, takes its GPU pool, and pins the host pool. Slow.
absl::StatusOr<std::unique_ptr<Device>> OpenGpu(const std::string& uuid, const Options& options,
                                                memory::HostPool& host_pool);

// The GPUs that could be opened. Creates no context. Fails, with the reason, if there are none.
absl::StatusOr<std::vector<DeviceInfo>> ListGpus();

// Fails if ListGpus does, although the machine is meant to have GPUs.
inline absl::Status CheckGpusAreUsable() {
  if (!memory::AreGpusExpected()) return absl::OkStatus();
  return Within("this machine's GPUs cannot be used, so workers on them get no cache",
                ListGpus().status());
}

}  // namespace kvdepot::transfer
