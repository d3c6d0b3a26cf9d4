#pragma once

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <sys/socket.h>

#include <chrono>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/unique_fd.h"
#include "kvdepot/key.h"

namespace kvdepot::service {

// Receives the file descriptors that cannot cross gRPC, and keeps them under a ticket until an
// attach request claims them. docs/protocol.md has the exchange. Thread-safe.
class DescriptorSocket {
 public:
  struct Delivery {
    std::optional<ucred> sender;        // As the kernel tells it.
    std::vector<UniqueFd> descriptors;  // In the order in which they came.
  };

  static absl::StatusOr<std::unique_ptr<DescriptorSocket>> Listen(const std::string& path);
  ~DescriptorSocket();

  // A ticket works once.
  absl::StatusOr<Delivery> Claim(const Key& ticket);

 private:
  struct Connection {
    UniqueFd socket;
    Key ticket{};
    std::chrono::steady_clock::time_point expiry;
    std::vector<UniqueFd> descriptors;
    bool claimed = false;
  };

  DescriptorSocket(UniqueFd listener, UniqueFd stop);

  void Run();
  void Accept() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Receive(Connection& connection) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const UniqueFd listener_;
  const UniqueFd stop_;
  const UniqueFd own_process_;

  absl::Mutex mutex_;
  std::list<Connection> connections_ ABSL_GUARDED_BY(mutex_);  // Only Run adds and removes.

  std::thread thread_;
};

}  // namespace kvdepot::service
