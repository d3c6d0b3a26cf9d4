#include "common/sockets.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <cstring>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot {
namespace {

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(Packet::kMaxDescriptors * sizeof(int))> bytes{};
};

}  // namespace

std::string DefaultSocketPath() { return fmt::format("/tmp/kvdepot-{}/kvdepot.sock", geteuid()); }

std::optional<std::string> SocketFromEnvironment() {
  const char* const path = std::getenv("KVDEPOT_SOCKET");  // NOLINT(concurrency-mt-unsafe)
  return path == nullptr || *path == '\0' ? std::nullopt : std::optional<std::string>(path);
}

std::string FindSocket() {
  // A daemon that was killed has left its files, so only a connection tells.
  const auto may_listen = [](const std::string& path) {
    const absl::StatusOr<sockaddr_un> address = UnixAddress(path);
    const UniqueFd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    return address.ok() && (connect(probe.get(), reinterpret_cast<const sockaddr*>(&*address),
                                    sizeof *address) == 0 ||
                            errno == EACCES || errno == EAGAIN);
  };
  if (std::optional<std::string> named = SocketFromEnvironment()) return *std::move(named);
  const bool is_service = may_listen(kServiceSocketPath) && !may_listen(DefaultSocketPath());
  return is_service ? kServiceSocketPath : DefaultSocketPath();
}

absl::Status CheckSocketFolder(const std::string& socket) {
  if (socket != DefaultSocketPath()) return absl::OkStatus();
  const std::string folder = socket.substr(0, socket.rfind('/'));
  struct stat file{};
  if (lstat(folder.c_str(), &file) != 0) return SystemError("cannot find " + folder);
  if (S_ISDIR(file.st_mode) && file.st_uid == geteuid() && (file.st_mode & 022) == 0) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      folder + " is not this user's alone; remove it, or choose another socket");
}

std::string GrpcTarget(const std::string& socket) {
  std::string target = "unix:";
  for (const unsigned char c : socket) {  // gRPC reads it as a URI.
    const bool plain = std::isalnum(c) != 0 || c == '.' || (c == '/' && target.back() != '/');
    target += plain ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return target;
}

absl::StatusOr<sockaddr_un> UnixAddress(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return InvalidArgument("the socket path {} is longer than {} bytes; choose a shorter one",
                           Quote(path), sizeof address.sun_path - 1);
  }
  path.copy(address.sun_path, path.size());
  return address;
}

absl::Status SendPacket(int socket, std::string_view bytes, std::span<const UniqueFd> descriptors) {
  if (descriptors.size() > Packet::kMaxDescriptors) {
    return InvalidArgument("a packet carries at most {} descriptors", Packet::kMaxDescriptors);
  }
  iovec payload{.iov_base = const_cast<char*>(bytes.data()), .iov_len = bytes.size()};
  msghdr message{.msg_iov = &payload, .msg_iovlen = 1};
  ControlBuffer control;
  if (!descriptors.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size() * sizeof(int));
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::ranges::transform(descriptors, reinterpret_cast<int*>(CMSG_DATA(header)), &UniqueFd::get);
  }
  if (TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) < 0) {
    return SystemError("cannot write to the descriptor socket");
  }
  return absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(int socket) {
  Packet packet{.bytes = std::string(Packet::kMaxBytes, '\0')};
  iovec payload{.iov_base = packet.bytes.data(), .iov_len = packet.bytes.size()};
  ControlBuffer control;
  msghdr message{.msg_iov = &payload,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  const ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  if (received < 0) return SystemError("no answer on the descriptor socket");

  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr;
       header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      packet.descriptors.emplace_back(fd);
    }
  }
  if (received == 0) return absl::UnavailableError("the descriptor socket was closed");
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    return absl::ResourceExhaustedError("too many open files; raise `ulimit -n`");
  }
  packet.bytes.resize(received);
  return packet;
}

void AllowMostDescriptors() {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

UniqueFd OpenOwnProcess() {
  return UniqueFd(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
}

bool HasExited(const UniqueFd& process) {
  pollfd watch{.fd = process.get(), .events = POLLIN};
  return poll(&watch, 1, 0) > 0;
}

}  // namespace kvdepot
