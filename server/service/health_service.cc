#include "server/service/health_service.h"

namespace kvdepot::service {

grpc::Status HealthService::Check(grpc::ServerContext* /*context*/, const Request* request,
                                  Response* response) {
  *response = StateOf(request->service());
  if (response->status() != Response::SERVICE_UNKNOWN) return grpc::Status::OK;
  return {grpc::NOT_FOUND, "service is unknown; leave it empty, or name kvdepot.v1.Cache"};
}

grpc::Status HealthService::Watch(grpc::ServerContext* context, const Request* request,
                                  grpc::ServerWriter<Response>* writer) {
  writer->Write(StateOf(request->service()));
  while (!stopping_.WaitForNotificationWithTimeout(absl::Seconds(1))) {
    if (context->IsCancelled()) return grpc::Status::CANCELLED;
  }
  writer->Write(StateOf(request->service()));
  return grpc::Status::OK;
}

HealthService::Response HealthService::StateOf(const std::string& service) const {
  Response response;
  if (service.empty() || service == "kvdepot.v1.Cache" || service == "kvdepot.v1.Admin") {
    response.set_status(stopping_.HasBeenNotified() ? Response::NOT_SERVING : Response::SERVING);
  } else {
    response.set_status(Response::SERVICE_UNKNOWN);
  }
  return response;
}

}  // namespace kvdepot::service
