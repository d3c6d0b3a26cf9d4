#pragma once

#include <absl/status/statusor.h>

#include <memory>
#include <string>
#include <vector>

#include "common/unique_fd.h"

namespace kvdepot::client {

// The daemon's process. A closed socket does not prove that its copies have stopped; its exit does.
class DaemonProcess {
 public:
  DaemonProcess(UniqueFd pidfd, pid_t pid) : pidfd_(std::move(pidfd)), pid_(pid) {}

  bool HasExited() const;

 private:
  const UniqueFd pidfd_;
  const pid_t pid_;  // For kernels without pidfds; 0 in another PID namespace.
};

// A connection to the descriptor socket. Keep it until Attach has answered. No call waits for more
// than a second.
class DescriptorChannel {
 public:
  // `socket` is the daemon's gRPC socket.
  static absl::StatusOr<DescriptorChannel> Connect(const std::string& socket);

  // Returns the descriptor's number under the ticket. It may not be sent before Flush.
  absl::StatusOr<uint32_t> Add(UniqueFd descriptor);
  absl::StatusOr<uint32_t> AddCopy(int descriptor);
  absl::Status Flush();

  const std::string& ticket() const { return ticket_; }
  const std::shared_ptr<const DaemonProcess>& daemon() const { return daemon_; }

 private:
  DescriptorChannel() = default;

  UniqueFd socket_;
  std::string ticket_;
  std::shared_ptr<const DaemonProcess> daemon_;
  std::vector<UniqueFd> unsent_;
  uint32_t added_ = 0;
};

}  // namespace kvdepot::client
