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
  std::optional<Response::ServingStatus> last;
  for (bool stopping = false; !context->IsCancelled();
       stopping = stopping_.WaitForNotificationWithTimeout(absl::Milliseconds(250))) {
    const Response now = StateOf(request->service());
    if (std::exchange(last, now.status()) != now.status()) writer->Write(now);
    if (stopping) return grpc::Status::OK;
  }
  return grpc::Status::CANCELLED;
}

HealthService::Response HealthService::StateOf(const std::string& service) const {
  Response response;
  if (service.empty() || service == "kvdepot.v1.Cache") {
    const bool serving = !stopping_.HasBeenNotified() && (service.empty() || daemon_.IsReady());
    response.set_status(serving ? Response::SERVING : Response::NOT_SERVING);
  } else {
    response.set_status(Response::SERVICE_UNKNOWN);
  }
  return response;
}

}  // namespace kvdepot::service
