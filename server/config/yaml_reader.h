#pragma once

#include "server/config/settings.h"

namespace kvdepot::config {

// Applies a file to `settings`. An error names the file, the line and the fix.
absl::Status ReadYaml(const File& file, Settings& settings);

}  // namespace kvdepot::config
