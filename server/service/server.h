#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "server/service/reloader.h"

namespace kvdepot::service {

// Serves a depot on its sockets and ports, for as long as it lives.
class Server {
 public:
  // The depot must outlive it. It serves at once, and returns when it has taken what it reserves on
  // GPUs.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const config::Settings& settings,
                                                       SettingsReader read_again,
                                                       depot::Depot& depot);

  virtual absl::Status Reload() = 0;
  // Those in effect.
  virtual std::shared_ptr<const config::Settings> settings() const = 0;

  // Closes the depot, lets the copies in flight drain, and answers every call.
  virtual ~Server() = default;
};

}  // namespace kvdepot::service
