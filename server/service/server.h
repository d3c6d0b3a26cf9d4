#pragma once

#include <absl/status/statusor.h>

#include <memory>

#include "server/config/settings.h"
#include "server/depot/depot.h"

namespace kvdepot::service {

// Serves a depot on its sockets and ports, for as long as it lives.
class Server {
 public:
  // Both must outlive it. It serves at once, and returns when it has taken what it reserves on
  // GPUs.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const config::Settings& settings,
                                                       depot::Depot& depot);

  // Closes the depot, lets the copies in flight drain, and answers every call.
  virtual ~Server() = default;
};

}  // namespace kvdepot::service
