#pragma once

#include "server/config/settings.h"

namespace kvdepot::config {

// Checks that the TLS files fit together, and that nothing is open beyond this machine without TLS
// and a token or a client certificate.
absl::Status CheckTcp(const Settings& settings);

}  // namespace kvdepot::config
