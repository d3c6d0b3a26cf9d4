#pragma once

#include <absl/status/status.h>

#include <functional>
#include <map>
#include <string>

#include "server/config/settings.h"

namespace kvdepot::config {

struct SettingKey {
  // Checks one value and applies it. A list gives its values one by one.
  std::function<absl::Status(const std::string& value, Settings& settings)> apply;
  bool takes_list = false;
};

// Every setting, by its dotted name.
const std::map<std::string, SettingKey>& SettingKeys();

}  // namespace kvdepot::config
