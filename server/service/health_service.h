#pragma once

#include <absl/synchronization/notification.h>

#include "grpc/health/v1/health.grpc.pb.h"
#include "server/service/daemon.h"

namespace kvdepot::service {

// The standard gRPC health service: the empty name is for liveness, and kvdepot.v1.Cache for
// readiness. The one built into gRPC brings threads that poll every socket,
// and each worker's call would then wake one of those before it reached ours.
class HealthService final : public grpc::health::v1::Health::Service {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  explicit HealthService(const Daemon& daemon) : daemon_(daemon) {}

  // Reports NOT_SERVING from now on, and ends all watches.
  void Stop() { stopping_.Notify(); }

  grpc::Status Check(grpc::ServerContext* context, const Request* request,
                     Response* response) override;
  grpc::Status Watch(grpc::ServerContext* context, const Request* request,
                     grpc::ServerWriter<Response>* writer) override;

 private:
  Response StateOf(const std::string& service) const;

  const Daemon& daemon_;
  absl::Notification stopping_;
};

}  // namespace kvdepot::service
