// Where the daemon's sockets are, and how file descriptors cross one.

#pragma once

#include <absl/status/statusor.h>
#include <sys/un.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/unique_fd.h"

namespace kvdepot {

// /tmp/kvdepot-UID/kvdepot.sock: the same in every shell and service of one user.
std::string DefaultSocketPath();
// Where the files in deploy/ put it.
inline constexpr const char* kServiceSocketPath = "/run/kvdepot/kvdepot.sock";
// KVDEPOT_SOCKET, unless that is unset or empty.
std::optional<std::string> SocketFromEnvironment();
// The socket for a command or a client that was given none: that of the environment; or else the
// service's, if a daemon listens only there; or else the default.
std::string FindSocket();

// Anyone could have made the default socket's folder, in order to be handed workers' memory. Fails
// if `socket` is the default and its folder is not this user's alone.
absl::Status CheckSocketFolder(const std::string& socket);

// The descriptor socket and the operators' socket lie beside the workers'.
inline std::string DescriptorSocketPath(const std::string& socket) { return socket + ".fd"; }
inline std::string AdminSocketPath(const std::string& socket) { return socket + ".admin"; }

// The socket as gRPC names it.
std::string GrpcTarget(const std::string& socket);

absl::StatusOr<sockaddr_un> UnixAddress(const std::string& path);

// One message on a SOCK_SEQPACKET socket.
struct Packet {
  static constexpr size_t kMaxBytes = 16;
  static constexpr size_t kMaxDescriptors = 253;  // The kernel's limit.

  std::string bytes;
  std::vector<UniqueFd> descriptors;
};

// `bytes` must not be empty.
absl::Status SendPacket(int socket, std::string_view bytes, std::span<const UniqueFd> descriptors);
absl::StatusOr<Packet> ReceivePacket(int socket);

// Raises this process's limit on open descriptors as far as it may.
void AllowMostDescriptors();

// A pidfd of this process; not valid where the kernel has none.
UniqueFd OpenOwnProcess();

// Whether the process behind a pidfd has exited.
bool HasExited(const UniqueFd& process);

}  // namespace kvdepot
