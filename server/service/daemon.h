#pragma once

#include "common/hash.h"
#include "server/config/settings.h"
#include "server/depot/depot.h"

namespace kvdepot::service {

// What all the services share.
struct Daemon {
  const char* state() const {
    if (depot.draining()) return "draining";
    return IsReady() ? "ready" : "starting";
  }
  // Whether a worker that comes now is served in full.
  bool IsReady() const { return started && depot.HasPool() && !depot.draining(); }

  const config::Settings& settings;
  depot::Depot& depot;
  const std::string boot_id = HexOf(RandomKey());
  const cache::Clock::time_point start = cache::Clock::now();

  std::atomic<bool> started = false;  // It listens, and has taken what it reserves on GPUs.
  // With the ports that were taken. Read them only once it has started.
  std::string admin_address;
  std::string metrics_address;
};

}  // namespace kvdepot::service
