#pragma once

#include "server/config/setting.h"

namespace kvdepot::config {

// Every setting but those of the tenants. They read and change `settings`.
std::vector<Setting> KeysOf(Settings& settings);
std::vector<Setting> KeysOf(const std::string& tenant_name, Tenant& tenant);
// Both of those, for every tenant.
std::vector<Setting> AllKeysOf(Settings& settings);

// A size, or a share such as 40% of the machine's memory or of the cgroup's limit.
absl::StatusOr<uint64_t> ReadPoolSize(const Value& value);

// The levels' names, in the order of LogLevel.
const std::vector<std::string>& LogLevelNames();

struct ShownSetting {
  std::string key;
  std::string value;   // Empty if it is unset.
  std::string origin;  // Empty for a default.
};

// Every value in effect, with the secrets hidden.
std::vector<ShownSetting> Show(Settings settings);

}  // namespace kvdepot::config
