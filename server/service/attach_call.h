#pragma once

#include <grpcpp/alarm.h>

#include <optional>

#include "kvdepot/v1/cache.grpc.pb.h"
#include "server/service/daemon.h"
#include "server/service/descriptor_socket.h"
#include "server/service/logging.h"
#include "server/service/rpc_loop.h"

namespace kvdepot::service {

// One Attach stream. The stream, the attachment and the worker's process end together, whichever
// of them goes first.
class AttachCall : public std::enable_shared_from_this<AttachCall> {
 public:
  // The parts of the service that it uses, which outlive it.
  struct Service {
    const Daemon& daemon;
    DescriptorSocket& descriptors;
    RepeatFilter& refusals;
  };

  explicit AttachCall(RpcLoop& loop) : ticket_(loop), loop_(loop) {}

  // Maps the worker's memory and answers. Slow, so not for the loop's thread.
  void Open(const Service& service);

  // For Serve.
  void Finish(const absl::Status& status);
  void OnDone();
  grpc::ServerContext context;
  v1::AttachRequest request;
  grpc::ServerAsyncWriter<grpc::ByteBuffer> writer{&context};

 private:
  absl::StatusOr<v1::AttachResponse> Attach(const Service& service);

  // Runs on the loop's thread, once the response has been written.
  void Watch(const Service& service);

  const RpcLoop::Ticket ticket_;
  RpcLoop& loop_;

  Key token_{};
  std::weak_ptr<const depot::Attachment> attachment_;
  UniqueFd worker_process_;

  bool done_ = false;
  std::optional<grpc::Alarm> alarm_;
};

}  // namespace kvdepot::service
