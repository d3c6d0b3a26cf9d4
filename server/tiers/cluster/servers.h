#pragma once

#include <functional>

#include "server/tiers/cluster/router.h"
#include "server/tiers/cluster/tls.h"
#include "server/tiers/options.h"

namespace kvdepot::tiers::cluster {

// What all sessions of one tier share. Thread-safe, once `on_failure` is set.
struct Servers {
  // Checks the options, and connects to nothing.
  static absl::StatusOr<std::unique_ptr<Servers>> Create(const ClusterOptions& options);

  // As commands take it.
  std::string expiry() const { return std::to_string(options.expiry.count()); }

  const ClusterOptions options;
  const TlsContext tls;  // Null if it is off.
  Router router;
  DeadlineExecutor resolver;
  std::function<void(const absl::Status&)> on_failure = [](const absl::Status&) {};
};

}  // namespace kvdepot::tiers::cluster
