#pragma once

#include <string>

#include "server/service/daemon.h"

namespace kvdepot::service {

// In Prometheus's text format. No label has a value that a worker chose. docs/monitoring.md lists
// them.
std::string RenderMetrics(const Daemon& daemon);

}  // namespace kvdepot::service
