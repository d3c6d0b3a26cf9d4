#pragma once

#include <absl/synchronization/mutex.h>
#include <grpcpp/grpcpp.h>

#include <atomic>
#include <memory>
#include <thread>

#include "common/thread_pool.h"
#include "proto/rpc.h"
#include "server/service/wire.h"

namespace kvdepot::service {

// The thread on which calls are handled, one at a time. A handler must not wait: it hands slow work
// on, with the call, and whoever ends the work answers.
class RpcLoop {
 public:
  // Counts a call, started or awaited, while it lives.
  class Ticket {
   public:
    explicit Ticket(RpcLoop& loop) : loop_(loop) { loop_.Count(1); }
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket() { loop_.Count(-1); }

   private:
    RpcLoop& loop_;
  };

  explicit RpcLoop(std::unique_ptr<grpc::ServerCompletionQueue> queue)
      : queue_(std::move(queue)), thread_([this] {
          NameThread("rpc");
          rpc::RunHandlers(*queue_);
        }) {}

  // Requires that the server has shut down. Waits for the calls that are left.
  ~RpcLoop() {
    const auto none = +[](const int* calls) { return *calls == 0; };
    {
      const absl::MutexLock lock(&mutex_, absl::Condition(none, &std::as_const(calls_)));
    }
    queue_->Shutdown();
    thread_.join();
  }

  grpc::ServerCompletionQueue* queue() { return queue_.get(); }

 private:
  void Count(int change) {
    const absl::MutexLock lock(&mutex_);
    calls_ += change;
  }

  absl::Mutex mutex_;
  int calls_ ABSL_GUARDED_BY(mutex_) = 0;

  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::thread thread_;
};

// Waits for calls of one raw method, and gives each to `handle` on the loop's thread. A Call has a
// `context`, a `request`, a `writer`, Finish(error), and OnDone(), which runs when it has ended or
// broken.
template <typename Call, typename Service, typename Method, typename Handler>
void Serve(RpcLoop& loop, Service& service, Method request_method, Handler handle) {
  const auto call = std::make_shared<Call>(loop);
  void* const done = rpc::Tag([call](bool /*ok*/) { call->OnDone(); });
  call->context.AsyncNotifyWhenDone(done);
  const auto bytes = std::make_shared<grpc::ByteBuffer>();
  (service.*request_method)(&call->context, bytes.get(), &call->writer, loop.queue(), loop.queue(),
                            rpc::Tag([=, &loop, &service](bool started) {
                              // gRPC never hands back the tag of a call that did not start.
                              if (!started) return rpc::Discard(done);
                              const absl::Status decoded = Decode(*bytes, call->request);
                              decoded.ok() ? handle(call) : call->Finish(decoded);
                              Serve<Call>(loop, service, request_method, handle);
                            }));
}

// A call with one request and one response.
template <typename Request, typename Response>
struct UnaryCall : std::enable_shared_from_this<UnaryCall<Request, Response>> {
  using Result = absl::StatusOr<Response>;

  explicit UnaryCall(RpcLoop& loop) : ticket(loop) {}

  // Once, from any thread.
  void Answer(const Result& response) {
    void* const sent = rpc::Tag([self = this->shared_from_this()](bool /*ok*/) {});
    if (response.ok()) {
      writer.Finish(Encode(*response), grpc::Status::OK, sent);
    } else {
      writer.FinishWithError(rpc::ToGrpc(response.status()), sent);
    }
  }
  void Finish(const absl::Status& error) { Answer(error); }
  void OnDone() { *cancelled = context.IsCancelled(); }

  const RpcLoop::Ticket ticket;
  grpc::ServerContext context;
  Request request;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> writer{&context};
  const std::shared_ptr<std::atomic<bool>> cancelled = std::make_shared<std::atomic<bool>>();
};

}  // namespace kvdepot::service
