// What the daemon and its clients share about using gRPC.

#pragma once

#include <absl/status/status.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/support/status.h>

#include <functional>
#include <string>

namespace kvdepot::rpc {

// The two libraries number their codes alike.
inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}
inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// Every tag on our completion queues is a Handler. What it captures lives until it has run.
using Handler = std::function<void(bool ok)>;

inline void* Tag(Handler handler) { return new Handler(std::move(handler)); }
inline void Discard(void* tag) { delete static_cast<Handler*>(tag); }

// Runs handlers until the queue has been shut down and is empty.
inline void RunHandlers(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
    const std::unique_ptr<Handler> handler(static_cast<Handler*>(tag));
    (*handler)(ok);
  }
}

}  // namespace kvdepot::rpc
