#pragma once

#include "common/thread_pool.h"
#include "kvdepot/v1/cache.grpc.pb.h"
#include "server/service/daemon.h"
#include "server/service/descriptor_socket.h"
#include "server/service/logging.h"
#include "server/service/rpc_loop.h"

namespace kvdepot::service {

// The workers' service: hands each call to the depot.
class CacheService {
 public:
  CacheService(Daemon& daemon, DescriptorSocket& descriptors)
      : daemon_(daemon), depot_(daemon.depot), descriptors_(descriptors) {}

  grpc::Service* service() { return &service_; }

  // Requires that the server has started.
  void Start(RpcLoop& loop);

 private:
  // Raw, so that Decode sees each request before protobuf does.
  using Methods = v1::Cache::WithRawMethod_Attach<
      v1::Cache::WithRawMethod_Detach<v1::Cache::WithRawMethod_Lookup<
          v1::Cache::WithRawMethod_Release<v1::Cache::WithRawMethod_Load<
              v1::Cache::WithRawMethod_Store<v1::Cache::WithRawMethod_Hint<
                  v1::Cache::WithRawMethod_Locate<v1::Cache::Service>>>>>>>>;
  using DetachCall = UnaryCall<v1::DetachRequest, v1::DetachResponse>;
  using LookupCall = UnaryCall<v1::LookupRequest, v1::LookupResponse>;
  using HintCall = UnaryCall<v1::HintRequest, v1::HintResponse>;

  absl::Status Detach(const std::shared_ptr<DetachCall>& call);
  absl::Status Lookup(const std::shared_ptr<LookupCall>& call);
  absl::Status Hint(const std::shared_ptr<HintCall>& call);
  absl::StatusOr<v1::LocateResponse> Locate(const v1::LocateRequest& message);
  absl::StatusOr<v1::ReleaseResponse> Release(const v1::ReleaseRequest& request);

  const Daemon& daemon_;
  depot::Depot& depot_;
  DescriptorSocket& descriptors_;
  RepeatFilter refusals_;  // For the attacher alone.
  Methods service_;
  ThreadPool attacher_{"attacher", 1};
  ThreadPool locator_{"locator", 1};
};

}  // namespace kvdepot::service
