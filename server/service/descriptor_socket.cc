#include "server/service/descriptor_socket.h"

#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "common/hash.h"
#include "common/limits.h"
#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"
#include "common/thread_pool.h"

namespace kvdepot::service {
namespace {

constexpr auto kTicketLifetime = std::chrono::minutes(1);
constexpr int kExpiryCheckMs = 1000;

}  // namespace

absl::StatusOr<std::unique_ptr<DescriptorSocket>> DescriptorSocket::Listen(
    const std::string& path) {
  KVD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(path));
  UniqueFd listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  UniqueFd stop(eventfd(0, EFD_CLOEXEC));
  if (!listener.valid() || !stop.valid() ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return SystemError("cannot listen on " + Quote(path));
  }
  return std::unique_ptr<DescriptorSocket>(
      new DescriptorSocket(std::move(listener), std::move(stop)));
}

DescriptorSocket::DescriptorSocket(UniqueFd listener, UniqueFd stop)
    : listener_(std::move(listener)),
      stop_(std::move(stop)),
      own_process_(OpenOwnProcess()),
      thread_([this] { Run(); }) {}

DescriptorSocket::~DescriptorSocket() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

absl::StatusOr<DescriptorSocket::Delivery> DescriptorSocket::Claim(const Key& ticket) {
  const absl::MutexLock lock(&mutex_);
  for (Connection& connection : connections_) {
    if (connection.ticket != ticket || connection.claimed) continue;
    connection.claimed = true;
    ucred sender{};
    socklen_t bytes = sizeof sender;
    if (getsockopt(connection.socket.get(), SOL_SOCKET, SO_PEERCRED, &sender, &bytes) != 0) {
      return SystemError("cannot tell who sent descriptor_ticket");
    }
    return Delivery{sender, std::exchange(connection.descriptors, {})};
  }
  return absl::NotFoundError(
      "descriptor_ticket is unknown or used; keep its connection open until Attach has answered");
}

void DescriptorSocket::Run() {
  NameThread("descriptors");
  constexpr size_t kOwn = 2;
  std::vector<pollfd> watched = {{.fd = stop_.get(), .events = POLLIN},
                                 {.fd = listener_.get(), .events = POLLIN}};
  while (true) {
    if (poll(watched.data(), watched.size(), watched.size() > kOwn ? kExpiryCheckMs : -1) < 0)
      continue;
    if (watched[0].revents != 0) return;

    const absl::MutexLock lock(&mutex_);
    const auto now = std::chrono::steady_clock::now();
    auto connection = connections_.begin();
    for (const pollfd& event : std::span(watched).subspan(kOwn)) {
      const bool keep =
          now < connection->expiry && (event.revents == 0 || Receive(*connection).ok());
      connection = keep ? std::next(connection) : connections_.erase(connection);
    }
    if (watched[1].revents != 0) Accept();

    watched.resize(kOwn);
    watched[1].events = connections_.size() < limits::kAttachments ? POLLIN : 0;
    for (const Connection& open : connections_) {
      watched.push_back({.fd = open.socket.get(), .events = POLLIN});
    }
  }
}

void DescriptorSocket::Accept() {
  Connection connection{
      .socket = UniqueFd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)),
      .ticket = RandomKey(),
      .expiry = std::chrono::steady_clock::now() + kTicketLifetime};
  if (!connection.socket.valid()) {
    spdlog::warn("{}", MessageOf(SystemError("cannot accept on the descriptor socket")));
    poll(nullptr, 0, 100);  // The cause, such as too many open files, will last a while.
    return;
  }
  const std::span process(&own_process_, own_process_.valid() ? 1 : 0);
  if (SendPacket(connection.socket.get(), BytesOf(connection.ticket), process).ok()) {
    connections_.push_back(std::move(connection));
  }
}

absl::Status DescriptorSocket::Receive(Connection& connection) {
  absl::StatusOr<Packet> packet = ReceivePacket(connection.socket.get());
  size_t waiting = packet.ok() ? packet->descriptors.size() : 0;
  for (const Connection& open : connections_) waiting += open.descriptors.size();
  if (waiting > limits::kDescriptors) {
    packet = absl::ResourceExhaustedError(
        fmt::format("more than {} descriptors are waiting to be attached", limits::kDescriptors));
  }
  if (absl::IsResourceExhausted(packet.status())) {
    spdlog::warn("dropped a worker's descriptors: {}", MessageOf(packet.status()));
  }
  KVD_RETURN_IF_ERROR(packet.status());
  std::ranges::move(packet->descriptors, std::back_inserter(connection.descriptors));
  return SendPacket(connection.socket.get(), "+", {});
}

}  // namespace kvdepot::service
