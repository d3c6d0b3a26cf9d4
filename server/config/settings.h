// The daemon's settings. config/kvdepot.yaml shows each with its default.

#pragma once

#include <absl/status/statusor.h>
#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/sockets.h"
#include "server/depot/options.h"

namespace kvdepot::config {

struct Tenant : depot::TenantLimits {
  // With neither of these, any worker may name the tenant.
  std::vector<uid_t> users;
  std::string token;
};

struct Access {
  std::optional<gid_t> group;
  std::optional<gid_t> admin_group;
  std::string admin_token;
};

struct Address {
  std::string host;  // An IP address.
  uint16_t port = 0;
  bool loopback = false;

  // "127.0.0.1:80" or "[::1]:80".
  std::string text() const;
};

// A file that was read along with the settings.
struct File {
  std::string path;
  std::string text;
};

struct Tcp {
  std::optional<Address> admin;
  std::optional<Address> metrics;
  std::string token;
  // In PEM.
  std::optional<File> certificate;
  std::optional<File> key;
  std::optional<File> client_ca;
};

enum class LogLevel { kDebug, kInfo, kWarning, kError };
enum class LogFormat { kText, kJson };

struct Settings {
  // An error that names the line or the flag of `key`, which must have been set.
  absl::Status Refuse(const std::string& key, const std::string& cause) const;

  std::map<std::string, depot::TenantLimits> TenantLimits() const {
    return {tenants.begin(), tenants.end()};
  }

  std::string socket = SocketFromEnvironment().value_or(DefaultSocketPath());
  std::vector<std::string> reserved_gpus;
  depot::Options depot;
  Access access;
  std::map<std::string, Tenant> tenants;
  Tcp tcp;
  LogLevel log_level = LogLevel::kInfo;
  LogFormat log_format = LogFormat::kText;

  // The line or the flag that set each key, for those that do not have their defaults.
  std::map<std::string, std::string> origins;
};

// What flags say, by key. A list is separated by commas.
using Overrides = std::map<std::string, std::string>;

// Reads the file, if there is one, applies the flags, and checks the whole. An error names the line
// or the flag, and the fix.
absl::StatusOr<Settings> ReadSettings(const std::optional<std::string>& path,
                                      const Overrides& overrides = {});

// "--host-pool-size" for "host_pool.size".
std::string FlagOf(const std::string& key);

}  // namespace kvdepot::config
