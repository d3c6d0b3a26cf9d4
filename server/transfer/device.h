// The two back ends: host memory, and a GPU.

#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "server/memory/host_pool.h"
#include "server/memory/region.h"
#include "server/transfer/options.h"
#include "server/transfer/queue.h"

namespace kvdepot::transfer {

struct DeviceInfo {
  std::string uuid;  // Empty for the host.
  std::string name;
  int numa_node = memory::kAnyNode;
  uint64_t staging_bytes = 0;
  bool shareable = true;   // Its compute mode lets two processes use it.
  int driver_version = 0;  // The CUDA version that its driver supports: 1000 x major + 10 x minor.
};

// Where a worker's memory is, and the queues that copy to and from it.
class Device {
 public:
  struct Parts {
    DeviceInfo info;
    std::shared_ptr<void> resources;  // What the rest refers to.
    memory::Extent cache;             // The GPU cache's memory; empty if there is none.
    std::unique_ptr<Copier> loads;
    std::unique_ptr<Copier> stores;
    std::unique_ptr<Copier> write_backs;  // Only with a cache.
  };

  // What crosses the link to the host yields to loads, for which requests are waiting.
  explicit Device(Parts parts)
      : info_(std::move(parts.info)),
        resources_(std::move(parts.resources)),
        cache_(parts.cache),
        loads_(std::move(parts.loads), Order::kShortestFirst),
        write_backs_(cache_.empty() ? nullptr
                                    : std::make_unique<Queue>(std::move(parts.write_backs),
                                                              Order::kArrival, &loads_)),
        stores_(std::move(parts.stores), Order::kArrival, cache_.empty() ? &loads_ : nullptr) {}
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }
  memory::Extent cache() const { return cache_; }
  Queue& loads() { return loads_; }
  Queue& stores() { return stores_; }
  // Requires a cache.
  Queue& write_backs() { return *write_backs_; }

  // Requires memory of this device, and one caller at a time. May be slow.
  virtual absl::StatusOr<memory::Region> Import(const memory::Export& exported) = 0;

  // Copies from an imported region, and waits for it.
  virtual absl::Status Read(const std::byte* from, std::span<std::byte> to) = 0;

 private:
  const DeviceInfo info_;
  const std::shared_ptr<void> resources_;
  const memory::Extent cache_;
  Queue loads_;
  const std::unique_ptr<Queue> write_backs_;
  Queue stores_;
};

// With Path::kStaged it has a stand-in for a GPU cache, so that one can be tested anywhere.
std::unique_ptr<Device> OpenHost(const Options& options);

// Creates a context on the GPU, takes its GPU pool, and pins the host pool. Slow.
absl::StatusOr<std::unique_ptr<Device>> OpenGpu(const std::string& uuid, const Options& options,
                                                memory::HostPool& host_pool);

// The GPUs that could be opened. Creates no context. Fails, with the reason, if there are none.
absl::StatusOr<std::vector<DeviceInfo>> ListGpus();

}  // namespace kvdepot::transfer
