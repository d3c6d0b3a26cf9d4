#include "client/cpp/connection.h"

#include <future>

#include "client/cpp/channel.h"
#include "client/cpp/fork_guard.h"
#include "common/sockets.h"
#include "common/status.h"
#include "common/thread_pool.h"

namespace kvdepot::client {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(10);
constexpr absl::Duration kLongestPause = absl::Seconds(1);
// While no daemon listens, an attempt is one failed connect, and a restarted daemon has hits
// waiting.
constexpr absl::Duration kLongestPauseWithoutDaemon = absl::Milliseconds(50);
constexpr auto kDetachTimeout = std::chrono::seconds(2);

// Starts one step of a stream with the tag it is given, and waits for it.
bool Await(const std::function<void(void* tag)>& start) {
  const auto done = std::make_shared<std::promise<bool>>();
  start(rpc::Tag([done](bool ok) { done->set_value(ok); }));
  return done->get_future().get();
}

DaemonInfo InfoOf(const v1::DaemonInfo& message) {
  return {.host_pool_bytes = message.host_pool_bytes(),
          .gpu_bytes = message.gpu_bytes(),
          .codec = message.codec(),
          .has_lower_tiers = message.has_lower_tiers()};
}

}  // namespace

Connection::Connection(std::string socket, const Registration& registration, Calls& calls)
    : socket_(std::move(socket)),
      registration_(registration),
      calls_(calls),
      link_(absl::UnavailableError("not attached yet")),
      thread_([this] { Run(); }) {}

Connection::~Connection() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  if (const absl::StatusOr<std::shared_ptr<Link>> last = link(); last.ok()) {
    v1::DetachRequest request;
    request.set_attachment((*last)->attachment);
    const auto answered = std::make_shared<std::promise<void>>();
    calls_.Start(*(*last)->stub, &v1::Cache::Stub::AsyncDetach, request, kDetachTimeout,
                 [answered](const auto& /*response*/) { answered->set_value(); });
    answered->get_future().wait();
  }
  {
    const absl::MutexLock lock(&mutex_);
    if (stream_ != nullptr) stream_->TryCancel();
  }
  thread_.join();
}

absl::StatusOr<std::shared_ptr<Link>> Connection::link() const {
  KVD_RETURN_IF_ERROR(CheckNotForked());
  const absl::MutexLock lock(&mutex_);
  return link_;
}

bool Connection::IsInvalid() const {
  return absl::IsInvalidArgument(link_.status()) || absl::IsOutOfRange(link_.status());
}

bool Connection::IsSettled() const {
  return link_.ok() || IsInvalid() || absl::IsPermissionDenied(link_.status());
}

bool Connection::WaitUntilSettled(absl::Duration timeout) const {
  if (!CheckNotForked().ok()) return true;
  const absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(this, &Connection::IsSettled), timeout);
}

void Connection::Run() {
  NameThread("kvdepot-attach");
  absl::Duration pause = kFirstPause;
  const absl::MutexLock lock(&mutex_);
  while (!stopping_) {
    grpc::ClientContext context;
    stream_ = &context;
    mutex_.Unlock();
    const absl::Status ending = Attach(context, pause);
    mutex_.Lock();
    stream_ = nullptr;
    link_ = ending;
    // No refusal is final: an import that failed may succeed later, or in the next daemon.
    mutex_.AwaitWithTimeout(absl::Condition(&stopping_), IsInvalid() ? kLongestPause : pause);
    pause = std::min(2 * pause, kLongestPause);
  }
}

absl::Status Connection::Attach(grpc::ClientContext& context, absl::Duration& pause) {
  const auto link = std::make_shared<Link>();
  std::unique_ptr<grpc::ClientAsyncReader<v1::AttachResponse>> stream;
  v1::AttachResponse response;
  {
    const std::string socket = socket_.empty() ? FindSocket() : socket_;
    absl::StatusOr<DescriptorChannel> connected = DescriptorChannel::Connect(socket);
    if (!connected.ok()) pause = std::min(pause, kLongestPauseWithoutDaemon);
    KVD_ASSIGN_OR_RETURN(DescriptorChannel descriptors, std::move(connected));
    KVD_ASSIGN_OR_RETURN(const v1::AttachRequest request, registration_.MakeRequest(descriptors));
    link->stub = v1::Cache::NewStub(OpenChannel(socket));
    link->daemon = descriptors.daemon();
    stream = link->stub->PrepareAsyncAttach(&context, request, calls_.queue());
    if (Await([&](void* tag) { stream->StartCall(tag); }) &&
        Await([&](void* tag) { stream->Read(&response, tag); })) {
      link->attachment = response.attachment();
      if (response.has_daemon()) link->info = InfoOf(response.daemon());
      pause = kFirstPause;
      const absl::MutexLock lock(&mutex_);
      link_ = link;
    }
  }
  grpc::Status status;
  Await([&](void* tag) { stream->Finish(&status, tag); });
  return status.ok() ? absl::UnavailableError("the daemon ended the attachment")
                     : rpc::FromGrpc(status);
}

}  // namespace kvdepot::client
