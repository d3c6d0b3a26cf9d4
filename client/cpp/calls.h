#pragma once

#include <absl/container/flat_hash_set.h>
#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>
#include <grpcpp/alarm.h>
#include <grpcpp/client_context.h>

#include <chrono>
#include <memory>
#include <thread>

#include "common/thread_pool.h"
#include "kvdepot/v1/cache.grpc.pb.h"
#include "proto/rpc.h"

namespace kvdepot::client {

// Runs asynchronous calls, and their callbacks on its one thread. Thread-safe.
class Calls {
 public:
  template <typename Request, typename Response>
  using Method = std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (v1::Cache::Stub::*)(
      grpc::ClientContext*, const Request&, grpc::CompletionQueue*);

  Calls()
      : thread_([this] {
          NameThread("kvdepot-rpc");
          rpc::RunHandlers(queue_);
        }) {}

  // Cancels all calls, and runs their callbacks.
  ~Calls() {
    {
      const absl::MutexLock lock(&mutex_);
      closed_ = true;
      for (grpc::ClientContext* context : pending_) context->TryCancel();
      for (grpc::Alarm* alarm : alarms_) alarm->Cancel();
    }
    queue_.Shutdown();
    thread_.join();
  }

  // Calls done(StatusOr<Response>) when the call ends; never, if the destructor has begun.
  // Returns the context, through which the call can be cancelled.
  template <typename Request, typename Response, typename Callback>
  std::weak_ptr<grpc::ClientContext> Start(v1::Cache::Stub& stub, Method<Request, Response> method,
                                           const Request& request,
                                           std::chrono::milliseconds timeout, Callback done) {
    struct Call {
      grpc::ClientContext context;
      std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> reader;
      Response response;
      grpc::Status status;
    };
    const auto call = std::make_shared<Call>();
    call->context.set_deadline(std::chrono::system_clock::now() + timeout);

    const absl::MutexLock lock(&mutex_);
    if (closed_) return {};
    pending_.insert(&call->context);
    call->reader = (stub.*method)(&call->context, request, &queue_);
    call->reader->Finish(&call->response, &call->status, rpc::Tag([this, call, done](bool /*ok*/) {
      done(call->status.ok() ? absl::StatusOr<Response>(std::move(call->response))
                             : rpc::FromGrpc(call->status));
      const absl::MutexLock relock(&mutex_);
      pending_.erase(&call->context);
    }));
    return std::shared_ptr<grpc::ClientContext>(call, &call->context);
  }

  // Calls `done` after the delay, unless the destructor has begun by then.
  void After(std::chrono::milliseconds delay, std::function<void()> done) {
    const auto alarm = std::make_shared<grpc::Alarm>();
    const absl::MutexLock lock(&mutex_);
    if (closed_) return;
    alarms_.insert(alarm.get());
    alarm->Set(&queue_, std::chrono::system_clock::now() + delay,
               rpc::Tag([this, alarm, done = std::move(done)](bool rang) {
                 if (rang) done();
                 const absl::MutexLock relock(&mutex_);
                 alarms_.erase(alarm.get());
               }));
  }

  // For a stream, which its owner must end before the destructor.
  grpc::CompletionQueue* queue() { return &queue_; }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_set<grpc::ClientContext*> pending_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<grpc::Alarm*> alarms_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;

  grpc::CompletionQueue queue_;
  std::thread thread_;
};

}  // namespace kvdepot::client
