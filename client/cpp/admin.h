#pragma once

#include <absl/status/statusor.h>

#include <string>

#include "kvdepot/v1/admin.pb.h"

namespace kvdepot::client {

// Asks the daemon at `socket`. Fails with kUnavailable if there is none, or it does not answer.
absl::StatusOr<v1::GetStatusResponse> GetStatus(const std::string& socket);

}  // namespace kvdepot::client
