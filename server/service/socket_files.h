#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <memory>
#include <string>

#include "common/unique_fd.h"
#include "server/config/settings.h"

namespace kvdepot::service {

// The right to listen at a socket path. It rests on a lock that the kernel drops however the daemon
// ends, so what a killed daemon left behind is never in the way, and a live one is never displaced.
class SocketFiles {
 public:
  // Makes the folder if need be, and removes stale sockets.
  static absl::StatusOr<std::unique_ptr<SocketFiles>> Claim(const std::string& socket,
                                                            const config::Access& access);
  // Removes the sockets that are still its own. The lock file stays, or two daemons could each lock
  // a file of that name.
  ~SocketFiles();

  // Call it once the daemon listens. It notes which files the sockets are.
  void Remember();
  // Fails if one of them has since been deleted or replaced, so that nobody can connect to it.
  absl::Status CheckIntact() const;

 private:
  SocketFiles(std::string socket, UniqueFd lock)
      : socket_(std::move(socket)), lock_(std::move(lock)) {}

  const std::string socket_;
  const UniqueFd lock_;
  std::map<std::string, std::pair<dev_t, ino_t>> files_;  // By path.
};

// The sockets are made for their owner alone. Once they exist, this lets the groups in.
absl::Status OpenSocketsToGroups(const std::string& socket, const config::Access& access);

}  // namespace kvdepot::service
