#pragma once

#include <absl/synchronization/mutex.h>

#include "common/hash.h"
#include "server/config/settings.h"
#include "server/depot/depot.h"

namespace kvdepot::service {

// What all the services share. Thread-safe.
class Daemon {
 public:
  Daemon(const config::Settings& settings, depot::Depot& served) : depot(served) {
    SetSettings(settings);
  }

  const char* state() const {
    if (depot.draining()) return "draining";
    return IsReady() ? "ready" : "starting";
  }
  // Whether a worker that comes now is served in full.
  bool IsReady() const { return started && depot.HasPool() && !depot.draining(); }

  // Those in effect. A reload replaces them.
  std::shared_ptr<const config::Settings> settings() const {
    const absl::MutexLock lock(&mutex_);
    return settings_;
  }
  // The same, with the size that the host pool has now.
  config::Settings SettingsAfterResize() const {
    config::Settings now = *settings();
    if (now.depot.host_pool_bytes / memory::kPageBytes != depot.pool_bytes() / memory::kPageBytes) {
      now.depot.host_pool_bytes = depot.pool_bytes();
      now.origins["host_pool.size"] = "kvdepot resize";
    }
    return now;
  }
  void SetSettings(const config::Settings& settings) {
    const absl::MutexLock lock(&mutex_);
    settings_ = std::make_shared<config::Settings>(settings);
  }

  depot::Depot& depot;
  const std::string boot_id = HexOf(RandomKey());
  const cache::Clock::time_point start = cache::Clock::now();

  std::atomic<bool> started = false;  // It listens, and has taken what it reserves on GPUs.
  // With the ports that were taken. Read them only once it has started.
  std::optional<config::Address> admin_address;
  std::optional<config::Address> metrics_address;

 private:
  mutable absl::Mutex mutex_;
  std::shared_ptr<const config::Settings> settings_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::service
