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

  using LedgerJob = absl::Status (depot::Ledger::*)(const depot::Selection&,
                                                    const depot::Progress&);
  grpc::Status RunOnLedger(const Context& context, const char* name, LedgerJob job,
                           const v1::Selection& selection, ProgressStream& stream) const;

  Daemon& daemon_;
  depot::Depot& depot_;
  Reloader& reloader_;
  const Door door_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace kvdepot::service
