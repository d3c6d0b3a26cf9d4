#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "server/depot/depot.h"

namespace kvdepot::service {

// Serves a depot at a socket, for as long as it lives.
class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& socket,
                                                       depot::Depot& depot);

  // Closes the depot, lets the copies in flight drain, and answers every call.
  virtual ~Server() = default;
};

}  // namespace kvdepot::service
