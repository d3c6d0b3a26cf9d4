#pragma once

#include "kvdepot/v1/admin.pb.h"
#include "server/service/access.h"
#include "server/service/daemon.h"

namespace kvdepot::service {

using SettingsReader = std::function<absl::StatusOr<config::Settings>()>;

// Reads the settings again, and applies those that need no restart. Thread-safe.
class Reloader {
 public:
  // `reopen_tcp` replaces the TCP listeners, which ends their connections.
  Reloader(Daemon& daemon, SettingsReader read, std::function<absl::Status()> reopen_tcp)
      : daemon_(daemon), read_(std::move(read)), reopen_tcp_(std::move(reopen_tcp)) {}

  // Changes nothing if the settings are bad. It logs what it did.
  absl::StatusOr<v1::ReloadResponse> Reload(Door door);

 private:
  absl::StatusOr<v1::ReloadResponse> ReadAndApply(Door door);
  void ApplyToTenants(const config::Settings& before, const config::Settings& after);

  Daemon& daemon_;
  const SettingsReader read_;
  const std::function<absl::Status()> reopen_tcp_;
  std::atomic_flag reloading_;
};

}  // namespace kvdepot::service
