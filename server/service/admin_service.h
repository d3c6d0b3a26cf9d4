#pragma once

#include "kvdepot/v1/admin.grpc.pb.h"
#include "server/depot/depot.h"

namespace kvdepot::service {

// The operators' service. Its calls run on gRPC's own threads, and may wait.
class AdminService final : public v1::Admin::Service {
 public:
  AdminService(depot::Depot& depot, std::string boot_id)
      : depot_(depot), boot_id_(std::move(boot_id)) {}

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::GetStatusRequest* request,
                         v1::GetStatusResponse* response) override;

 private:
  depot::Depot& depot_;
  const std::string boot_id_;
  const cache::Clock::time_point start_ = cache::Clock::now();
};

}  // namespace kvdepot::service
