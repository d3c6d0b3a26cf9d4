// Which settings can change while the daemon serves.

#pragma once

#include "server/config/settings.h"

namespace kvdepot::config {

// The keys of the settings whose values differ. A secret or a file differs by its contents too.
std::vector<std::string> Differences(Settings first, Settings second);

// `current`, with all that can change at once taken from `fresh`. Fails if the two do not go
// together.
absl::StatusOr<Settings> WithReloadable(Settings current, const Settings& fresh);

}  // namespace kvdepot::config
