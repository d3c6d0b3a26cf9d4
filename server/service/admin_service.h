#pragma once

#include "kvdepot/v1/admin.grpc.pb.h"
#include "server/service/access.h"
#include "server/service/reloader.h"

namespace kvdepot::service {

// The operators' service behind one door. Its calls run on gRPC's own threads, and may wait.
class AdminService final : public v1::Admin::Service {
 public:
  AdminService(Daemon& daemon, Reloader& reloader, Door door)
      : daemon_(daemon), depot_(daemon.depot), reloader_(reloader), door_(door) {}

 private:
  using Context = grpc::ServerContext;
  using ProgressStream = grpc::ServerWriter<v1::Progress>;

  grpc::Status GetStatus(Context* context, const v1::GetStatusRequest* request,
                         v1::GetStatusResponse* response) override;
  grpc::Status ListWorkers(Context* context, const v1::ListWorkersRequest* request,
                           v1::ListWorkersResponse* response) override;
  grpc::Status ListNamespaces(Context* context, const v1::ListNamespacesRequest* request,
                              v1::ListNamespacesResponse* response) override;
  grpc::Status GetSettings(Context* context, const v1::GetSettingsRequest* request,
                           v1::GetSettingsResponse* response) override;
  grpc::Status Diagnose(Context* context, const v1::DiagnoseRequest* request,
                        v1::DiagnoseResponse* response) override;
  grpc::Status WatchEvents(Context* context, const v1::WatchEventsRequest* request,
                           grpc::ServerWriter<v1::WatchEventsResponse>* stream) override;

  grpc::Status Explain(Context* context, const v1::ExplainRequest* request,
                       v1::ExplainResponse* response) override;
  grpc::Status GetSizing(Context* context, const v1::GetSizingRequest* request,
                         v1::GetSizingResponse* response) override;
  grpc::Status WatchRequests(Context* context, const v1::WatchRequestsRequest* request,
                             grpc::ServerWriter<v1::WatchRequestsResponse>* stream) override;
  grpc::Status PreviewPurge(Context* context, const v1::PurgeRequest* request,
                            ProgressStream* stream) override;
  grpc::Status Purge(Context* context, const v1::PurgeRequest* request,
                     ProgressStream* stream) override;
  grpc::Status Pin(Context* context, const v1::PinRequest* request,
                   ProgressStream* stream) override;
  grpc::Status Unpin(Context* context, const v1::UnpinRequest* request,
                     ProgressStream* stream) override;
  grpc::Status Flush(Context* context, const v1::FlushRequest* request,
                     ProgressStream* stream) override;
  grpc::Status Drain(Context* context, const v1::DrainRequest* request,
                     ProgressStream* stream) override;
  grpc::Status Resume(Context* context, const v1::ResumeRequest* request,
                      v1::ResumeResponse* response) override;
  grpc::Status SetQuota(Context* context, const v1::SetQuotaRequest* request,
                        v1::SetQuotaResponse* response) override;
  grpc::Status SetDiskQuota(Context* context, const v1::SetDiskQuotaRequest* request,
                            v1::SetQuotaResponse* response) override;
  grpc::Status Resize(Context* context, const v1::ResizeRequest* request,
                      ProgressStream* stream) override;
  grpc::Status DetachWorker(Context* context, const v1::DetachWorkerRequest* request,
                            v1::DetachWorkerResponse* response) override;
  grpc::Status SetLogLevel(Context* context, const v1::SetLogLevelRequest* request,
                           v1::SetLogLevelResponse* response) override;
  grpc::Status Reload(Context* context, const v1::ReloadRequest* request,
                      v1::ReloadResponse* response) override;

  // Every call goes through one of these, which run it only for a caller with the right.
  absl::Status Check(const Context& context, Right right) const;
  grpc::Status Read(const Context& context, absl::FunctionRef<void()> read) const;
  grpc::Status Change(const Context& context, const std::string& what,
                      absl::FunctionRef<absl::Status()> change) const;

  grpc::Status TryToRead(const Context& context, absl::FunctionRef<absl::Status()> read) const;
  grpc::Status Watch(const Context& context, absl::FunctionRef<void()> stream);

  // For Pin and Unpin, and for both kinds of quota.
  template <typename Request>
  grpc::Status ChangePins(const Context& context, const Request& request,
                          ProgressStream& stream) const;
  template <typename Request>
  grpc::Status ChangeQuota(const Context& context, const Request& request,
                           v1::SetQuotaResponse& response) const;

  Daemon& daemon_;
  depot::Depot& depot_;
  Reloader& reloader_;
  const Door door_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace kvdepot::service
