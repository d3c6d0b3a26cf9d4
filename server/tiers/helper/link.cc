#include "server/tiers/helper/link.h"

#include <fcntl.h>
#include <grpcpp/create_channel.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"
#include "proto/rpc.h"

namespace kvdepot::tiers::helper {
namespace {

// After this the slot is used again. What the helper still does to it costs only misses.
constexpr auto kLongestCall = std::chrono::minutes(1);
constexpr timeval kLongestHandover{.tv_sec = 3};

bool HasNews(const UniqueFd& socket) {
  pollfd news{socket.get(), POLLIN};
  return poll(&news, 1, 0) > 0;
}

}  // namespace

std::string WordsOfHelper(const std::string& text) { return Printable(text.substr(0, 500)); }

Link::Link(std::string socket, std::string record_prefix, Meter& meter)
    : socket_(std::move(socket)),
      record_prefix_(std::move(record_prefix)),
      meter_(meter),
      buffer_file_(memfd_create("tier-buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  // A helper that could shrink it could crash the daemon.
  const int file = buffer_file_.get();
  const bool is_sealed = ftruncate(file, kBufferBytes) == 0 &&
                         fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0;
  void* const start = is_sealed
                          ? mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                          : MAP_FAILED;
  if (start == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "cannot make the helper's buffer");
  }
  buffer_.reset(static_cast<std::byte*>(start), [](std::byte* all) { munmap(all, kBufferBytes); });

  uint64_t offset = 0;
  const auto add = [&](Pool<Slot>& slots, uint64_t bytes) {
    slots.Add(std::make_unique<Slot>(Slot{offset, {buffer_.get() + offset, bytes}}));
    offset += bytes;
  };
  for (size_t i = 0; i < kSlotsOfEachSize; ++i) {
    add(small_slots_, kSmallSlotBytes);
    add(large_slots_, kLargeSlotBytes);
  }
}

Link::~Link() {
  const absl::MutexLock lock(&mutex_);
  closing_ = true;
  for (grpc::ClientContext* const context : running_) context->TryCancel();
}

absl::Status Link::Fail(const absl::Status& cause) {
  // Not in the helper's own code, which could pass for a caller's deadline.
  absl::Status fault =
      absl::UnavailableError(fmt::format("the helper at {}: {}", Quote(socket_), MessageOf(cause)));
  const absl::MutexLock lock(&mutex_);
  last_fault_ = fault;
  if (!closing_ && backoff_.Fail()) meter_.CountFailure(fault);
  return fault;
}

std::optional<v1::DescribeStoreResponse> Link::description() const {
  const absl::MutexLock lock(&mutex_);
  return description_;
}

absl::Status Link::Run(Rpc rpc) {
  KVD_ASSIGN_OR_RETURN(const std::shared_ptr<Session> session, Connect());
  const absl::Status status = RunCancellably(*session, rpc);
  if (status.ok()) {
    backoff_.Succeed();
    return status;
  }
  if (!absl::IsAborted(status)) {
    const absl::MutexLock lock(&mutex_);
    if (session_ == session) session_.reset();
  }
  return Fail(status);
}

absl::StatusOr<std::shared_ptr<Link::Session>> Link::Connect() {
  const absl::MutexLock one_at_a_time(&connecting_);
  {
    const absl::MutexLock lock(&mutex_);
    if (closing_) return absl::CancelledError("the daemon is stopping");
    if (backoff_.waiting()) return last_fault_;
    // The socket has news only once the helper has gone. If another is there by now, nobody
    // notices.
    if (session_ && !HasNews(session_->buffer_socket)) return session_;
  }
  auto session = std::make_shared<Session>();
  if (const absl::Status shared = ShareBuffer(*session); !shared.ok()) {
    return Fail({shared.code(),
                 MessageOf(shared) + "; check that it runs, as this user, with that --socket"});
  }
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, "localhost");
  session->stub = v1::TierHelper::NewStub(grpc::CreateCustomChannel(
      GrpcTarget(socket_), grpc::InsecureChannelCredentials(), arguments));

  v1::DescribeStoreRequest request;
  request.set_record_prefix(record_prefix_);
  v1::DescribeStoreResponse description;
  const absl::Status described =
      RunCancellably(*session, [&](const Session& fresh, grpc::ClientContext& context) {
        return fresh.stub->Describe(&context, request, &description);
      });
  if (!described.ok()) return Fail(described);
  const absl::MutexLock lock(&mutex_);
  description_ = std::move(description);
  return session_ = std::move(session);
}

absl::Status Link::ShareBuffer(Session& session) const {
  KVD_ASSIGN_OR_RETURN(const sockaddr_un address, UnixAddress(DescriptorSocketPath(socket_)));
  session.buffer_id = BytesOf(RandomKey());
  session.buffer_socket = UniqueFd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const int fd = session.buffer_socket.get();
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO}) {
    setsockopt(fd, SOL_SOCKET, option, &kLongestHandover, sizeof kLongestHandover);
  }
  if (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return SystemError("cannot connect");
  }
  KVD_RETURN_IF_ERROR(SendPacket(fd, session.buffer_id, {&buffer_file_, 1}));
  char answer = 0;
  if (TEMP_FAILURE_RETRY(recv(fd, &answer, 1, 0)) == 1) return absl::OkStatus();
  return absl::UnavailableError("it did not take the buffer (see its log)");
}

absl::Status Link::RunCancellably(const Session& session, Rpc rpc) {
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kLongestCall);
  {
    const absl::MutexLock lock(&mutex_);
    if (closing_) return absl::CancelledError("the daemon is stopping");
    running_.insert(&context);
  }
  const absl::Status status = rpc::FromGrpc(rpc(session, context));
  const absl::MutexLock lock(&mutex_);
  running_.erase(&context);
  return {status.code(), WordsOfHelper(MessageOf(status))};
}

}  // namespace kvdepot::tiers::helper
