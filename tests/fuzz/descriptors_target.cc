// The descriptor socket. The input is a script for four workers, in steps of three bytes: who does
// what, and two numbers. The descriptors are ends of pipes, so a leaked one keeps its pipe open.

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include "bench/tiers/tools.h"
#include "common/sockets.h"
#include "server/service/descriptor_socket.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

enum Step : char { kSend, kSendWithCredentials, kClaim, kClaimWrongly, kHangUp, kSteps };

struct Listener {
  const bench::ScratchFolder folder{"/tmp"};
  const std::string path = folder.path() / "socket";
  const std::unique_ptr<service::DescriptorSocket> socket =
      Must(service::DescriptorSocket::Listen(path));
};

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    KVD_REQUIRE(pipe2(ends.data(), O_CLOEXEC) == 0);
    kept = UniqueFd(ends[0]);
    sent = UniqueFd(ends[1]);
  }
  UniqueFd kept;
  UniqueFd sent;
};

ino_t InodeOf(const UniqueFd& file) {
  struct stat facts{};
  KVD_REQUIRE(fstat(file.get(), &facts) == 0);
  return facts.st_ino;
}

template <typename T>
void AppendControl(std::vector<char>& control, int type, std::span<const T> items) {
  const cmsghdr header{CMSG_LEN(items.size_bytes()), SOL_SOCKET, type};
  const size_t start = control.size();
  control.resize(start + CMSG_SPACE(items.size_bytes()));
  std::memcpy(&control[start], &header, sizeof header);
  std::ranges::copy(std::as_bytes(items),
                    reinterpret_cast<std::byte*>(control.data() + start + CMSG_LEN(0)));
}

class Sender {
 public:
  explicit Sender(const Listener& listener)
      : daemon_(*listener.socket), socket_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {
    const sockaddr_un address = Must(UnixAddress(listener.path));
    KVD_REQUIRE(
        connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    const Packet greeting = Must(ReceivePacket(socket_.get()));
    KVD_REQUIRE(greeting.bytes.size() == ticket_.size());
    std::ranges::copy(greeting.bytes, ticket_.begin());
  }

  // Waits until the daemon has let go.
  ~Sender() {
    shutdown(socket_.get(), SHUT_WR);
    KVD_REQUIRE(!ReceivePacket(socket_.get()).ok());
    KVD_REQUIRE(!daemon_.Claim(ticket_).ok());
  }

  // The descriptors go in two control messages. Returns false if the packet has ended the talk.
  bool Send(std::string bytes, std::span<const Pipe> pipes, size_t count, bool credentials) {
    std::vector<int> files;
    for (size_t i = 0; i < count; ++i) {
      const UniqueFd& file = pipes[(i * i + bytes.size()) % pipes.size()].sent;
      files.push_back(file.get());
      sent_.push_back(InodeOf(file));
    }
    std::vector<char> control;
    const ucred self{getpid(), getuid(), getgid()};
    AppendControl<int>(control, SCM_RIGHTS, std::span(files).first(count / 3));
    if (credentials) AppendControl<ucred>(control, SCM_CREDENTIALS, {&self, 1});
    AppendControl<int>(control, SCM_RIGHTS, std::span(files).subspan(count / 3));
    iovec payload{bytes.data(), bytes.size()};
    const msghdr message{.msg_iov = &payload,
                         .msg_iovlen = 1,
                         .msg_control = control.data(),
                         .msg_controllen = control.size()};
    KVD_REQUIRE(sendmsg(socket_.get(), &message, MSG_NOSIGNAL) == std::ssize(bytes));
    if (bytes.empty()) return false;
    KVD_REQUIRE(Must(ReceivePacket(socket_.get())).bytes == "+");
    return true;
  }

  // A ticket works once, and gives what its own connection has sent, in order.
  bool Claim() {
    const auto delivery = daemon_.Claim(ticket_);
    KVD_REQUIRE(delivery.ok() != std::exchange(claimed_, true));
    if (!delivery.ok()) return false;
    KVD_REQUIRE(delivery->sender->pid == getpid());
    KVD_REQUIRE(std::ranges::equal(delivery->descriptors, sent_, {}, InodeOf));
    return !sent_.empty();
  }

  void ClaimWrongly(uint8_t bit) {
    Key ticket = ticket_;
    ticket[bit / 8 % ticket.size()] ^= 1 << bit % 8;
    KVD_REQUIRE(absl::IsNotFound(daemon_.Claim(ticket).status()));
  }

 private:
  service::DescriptorSocket& daemon_;
  const UniqueFd socket_;
  Key ticket_{};
  std::vector<ino_t> sent_;
  bool claimed_ = false;
};

bool RunDescriptors(std::string_view input) {
  static const Listener kListener;
  std::array<Pipe, 3> pipes;
  std::array<std::optional<Sender>, 4> senders;
  size_t allowance = 900;  // Within the usual limit on open files.
  bool delivered = false;
  for (input = input.substr(0, 3 * 32); !input.empty();) {
    const uint8_t first = TakeByte(input);
    const uint8_t bytes = TakeByte(input);
    const size_t count = std::min<size_t>({TakeByte(input), Packet::kMaxDescriptors, allowance});
    std::optional<Sender>& sender = senders[first / kSteps % senders.size()];
    if (!sender) sender.emplace(kListener);
    const int step = first % kSteps;
    if (step == kSend || step == kSendWithCredentials) {
      allowance -= count;
      if (!sender->Send(std::string(bytes, 'x'), pipes, count, step != kSend)) sender.reset();
    }
    if (step == kClaim) delivered |= sender->Claim();
    if (step == kClaimWrongly) sender->ClaimWrongly(bytes);
    if (step == kHangUp) sender.reset();
  }
  for (std::optional<Sender>& sender : senders) sender.reset();
  for (Pipe& pipe : pipes) {
    pipe.sent = UniqueFd();
    pollfd hang_up{.fd = pipe.kept.get()};
    KVD_REQUIRE(TEMP_FAILURE_RETRY(poll(&hang_up, 1, 5000)) == 1);
  }
  return delivered;
}

std::vector<std::string> DescriptorsSeeds() {
  constexpr char kSecond = kSteps;
  return {
      {kSend, 1, 3, kClaim, 0, 0, kClaim, 0, 0, kSend, 1, 2},
      {kSendWithCredentials, 40, '\xFD', kSecond + kSend, 1, 1, kSend,   1, 5, kClaimWrongly, 9, 0,
       kSecond + kSend,      0,  7,      kClaim,          0, 0, kHangUp, 0, 0}};
}

}  // namespace

Target DescriptorsTarget() { return {"descriptors", RunDescriptors, DescriptorsSeeds}; }

}  // namespace kvdepot::fuzz
