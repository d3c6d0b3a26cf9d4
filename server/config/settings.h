// The daemon's settings. config/kvdepot.yaml shows each with its default.

#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <vector>

#include "common/sockets.h"
#include "server/depot/options.h"

namespace kvdepot::config {

struct Settings {
  std::string socket = DefaultSocketPath();
  std::vector<std::string> reserved_gpus;
  depot::Options depot;
};

// Reads YAML. An error names `file_name`, the line and the fix.
absl::StatusOr<Settings> ParseSettings(const std::string& text, const std::string& file_name);
absl::StatusOr<Settings> ReadSettings(const std::string& path);

}  // namespace kvdepot::config
