#pragma once

#include <absl/synchronization/mutex.h>

#include <map>
#include <optional>
#include <span>

#include "server/depot/attachment.h"

namespace kvdepot::depot {

// Opens devices as workers come to use them, and keeps them open. Thread-safe.
class Devices {
 public:
  struct Report {
    transfer::DeviceInfo info;
    cache::GpuCache::Report cache;
  };

  Devices(const transfer::Options& options, memory::HostPool& host_pool, cache::Cache& cache)
      : options_(options), host_pool_(host_pool), cache_(cache) {}

  // Opens GPUs ahead of their workers. "all" stands for every visible one. Slow.
  absl::Status Reserve(std::span<const std::string> uuids);

  // Maps one worker's memory. Slow.
  absl::StatusOr<WorkerMemory> Import(std::span<const memory::Export> regions,
                                      std::optional<memory::MemfdExport> control_block);

  std::vector<Report> OpenGpus() const;

 private:
  struct Opened {
    std::unique_ptr<transfer::Device> device;
    cache::GpuCache* gpu_cache = nullptr;
  };

  absl::StatusOr<const Opened*> Open(const std::string& uuid)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(import_mutex_);

  const transfer::Options options_;
  memory::HostPool& host_pool_;
  cache::Cache& cache_;

  absl::Mutex import_mutex_;  // Held through slow driver calls.
  std::map<std::string, Opened> devices_ ABSL_GUARDED_BY(import_mutex_);

  mutable absl::Mutex gpus_mutex_;
  std::vector<const Opened*> gpus_ ABSL_GUARDED_BY(gpus_mutex_);
};

}  // namespace kvdepot::depot
