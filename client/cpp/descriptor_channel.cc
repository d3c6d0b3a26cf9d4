#include "client/cpp/descriptor_channel.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <csignal>

#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::client {

bool DaemonProcess::HasExited() const {
  if (pidfd_.valid()) return kvdepot::HasExited(pidfd_);
  return pid_ > 0 && kill(pid_, 0) != 0 && errno == ESRCH;
}

absl::StatusOr<DescriptorChannel> DescriptorChannel::Connect(const std::string& socket) {
  KVD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(DescriptorSocketPath(socket)));
  DescriptorChannel channel;
  channel.socket_ = UniqueFd(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const int fd = channel.socket_.get();
  const timeval patience{.tv_sec = 1};
  ucred peer{};
  socklen_t peer_bytes = sizeof peer;
  if (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) != 0 ||
      setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) != 0 ||
      connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &peer_bytes) != 0) {
    if (errno == EACCES) {
      return absl::PermissionDeniedError(
          fmt::format("this user may not use {}; run as the daemon's user, or in its access.group",
                      Quote(socket)));
    }
    return absl::UnavailableError(MessageOf(SystemError("no daemon at " + Quote(socket))) +
                                  "; start kvdepotd with that socket");
  }
  KVD_RETURN_IF_ERROR(CheckSocketFolder(socket));

  KVD_ASSIGN_OR_RETURN(Packet greeting, ReceivePacket(fd));
  channel.ticket_ = std::move(greeting.bytes);
  greeting.descriptors.resize(1);
  channel.daemon_ = std::make_shared<DaemonProcess>(std::move(greeting.descriptors[0]), peer.pid);
  return channel;
}

absl::StatusOr<uint32_t> DescriptorChannel::Add(UniqueFd descriptor) {
  constexpr size_t kBatch = 64;  // Stays well under a worker's limit on open files.
  unsent_.push_back(std::move(descriptor));
  if (unsent_.size() == kBatch) KVD_RETURN_IF_ERROR(Flush());
  return added_++;
}

absl::StatusOr<uint32_t> DescriptorChannel::AddCopy(int descriptor) {
  UniqueFd copy(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) return SystemError("cannot copy a descriptor");
  return Add(std::move(copy));
}

absl::Status DescriptorChannel::Flush() {
  KVD_RETURN_IF_ERROR(SendPacket(socket_.get(), "+", unsent_));
  unsent_.clear();
  return ReceivePacket(socket_.get()).status();
}

}  // namespace kvdepot::client
