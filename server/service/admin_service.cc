#include "server/service/admin_service.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <absl/synchronization/notification.h>
#include <spdlog/spdlog.h>

#include "common/status.h"
#include "common/text.h"
#include "proto/rpc.h"
#include "server/config/keys.h"
#include "server/service/admin_streams.h"
#include "server/service/logging.h"
#include "server/service/reports.h"
#include "server/service/selections.h"
#include "server/service/traffic_reports.h"

namespace kvdepot::service {
namespace {

// Each takes a thread, and some must be left for other calls.
constexpr int kMostWatchers = 16;

}  // namespace

absl::Status AdminService::Check(const Context& context, Right right) const {
  const auto header = context.client_metadata().find("authorization");
  return Authorise(*daemon_.settings(), door_, right,
                   header == context.client_metadata().end()
                       ? std::string_view()
                       : std::string_view(header->second.data(), header->second.size()));
}

grpc::Status AdminService::Read(const Context& context, absl::FunctionRef<void()> read) const {
  const absl::Status allowed = Check(context, Right::kRead);
  if (allowed.ok()) read();
  return rpc::ToGrpc(allowed);
}

grpc::Status AdminService::TryToRead(const Context& context,
                                     absl::FunctionRef<absl::Status()> read) const {
  const absl::Status allowed = Check(context, Right::kRead);
  return rpc::ToGrpc(allowed.ok() ? read() : allowed);
}

grpc::Status AdminService::Watch(const Context& context, absl::FunctionRef<void()> stream) {
  const absl::Cleanup leave = [this] { --watchers_; };
  if (++watchers_ > kMostWatchers) {
    return {grpc::RESOURCE_EXHAUSTED,
            fmt::format("{} readers are watching events or requests, which is the limit",
                        kMostWatchers)};
  }
  return Read(context, stream);
}

grpc::Status AdminService::Change(const Context& context, const std::string& what,
                                  absl::FunctionRef<absl::Status()> change) const {
  if (const absl::Status allowed = Check(context, Right::kChange); !allowed.ok()) {
    return rpc::ToGrpc(allowed);
  }
  spdlog::info("an operator {} asks to {}",
               door_ == Door::kTcp ? "at " + Quote(context.peer()) : "on the admin socket", what);
  return rpc::ToGrpc(change());
}

grpc::Status AdminService::GetStatus(Context* context, const v1::GetStatusRequest* /*request*/,
                                     v1::GetStatusResponse* response) {
  return Read(*context, [&] { *response = ReportStatus(daemon_); });
}

grpc::Status AdminService::ListWorkers(Context* context, const v1::ListWorkersRequest* /*request*/,
                                       v1::ListWorkersResponse* response) {
  return Read(*context, [&] { *response = ReportWorkers(depot_); });
}

grpc::Status AdminService::ListNamespaces(Context* context,
                                          const v1::ListNamespacesRequest* /*request*/,
                                          v1::ListNamespacesResponse* response) {
  return Read(*context, [&] { *response = ReportNamespaces(daemon_); });
}

grpc::Status AdminService::GetSettings(Context* context, const v1::GetSettingsRequest* /*request*/,
                                       v1::GetSettingsResponse* response) {
  return Read(*context, [&] { *response = ReportSettings(daemon_.SettingsAfterResize()); });
}

grpc::Status AdminService::Diagnose(Context* context, const v1::DiagnoseRequest* /*request*/,
                                    v1::DiagnoseResponse* response) {
  return Read(*context, [&] { *response = ReportDiagnosis(daemon_.SettingsAfterResize()); });
}

grpc::Status AdminService::WatchEvents(Context* context, const v1::WatchEventsRequest* request,
                                       grpc::ServerWriter<v1::WatchEventsResponse>* stream) {
  return Watch(*context, [&] { StreamEvents(depot_, *request, *context, *stream); });
}

grpc::Status AdminService::WatchRequests(Context* context,
                                         const v1::WatchRequestsRequest* /*request*/,
                                         grpc::ServerWriter<v1::WatchRequestsResponse>* stream) {
  return Watch(*context, [&] { StreamRequests(depot_, *context, *stream); });
}

grpc::Status AdminService::Explain(Context* context, const v1::ExplainRequest* request,
                                   v1::ExplainResponse* response) {
  return TryToRead(*context, [&]() -> absl::Status {
    KVD_ASSIGN_OR_RETURN(const auto lookups,
                         depot_.FindLookups(request->request_id(), request->tenant()));
    *response = ReportLookups(lookups);
    return absl::OkStatus();
  });
}

grpc::Status AdminService::GetSizing(Context* context, const v1::GetSizingRequest* /*request*/,
                                     v1::GetSizingResponse* response) {
  return TryToRead(*context, [&]() -> absl::Status {
    KVD_ASSIGN_OR_RETURN(const replay::Curve curve,
                         depot_.Size([&] { return !context->IsCancelled(); }));
    *response = ReportSizing(curve);
    return absl::OkStatus();
  });
}

// It changes nothing, but it would tell a reader whether a salt is in use.
grpc::Status AdminService::PreviewPurge(Context* context, const v1::PurgeRequest* request,
                                        ProgressStream* stream) {
  return Change(*context, "preview a purge of " + Describe(*request), [&]() -> absl::Status {
    KVD_ASSIGN_OR_RETURN(const depot::PurgeRequest purge, PurgeOf(*request, depot_));
    ProgressWriter progress(*context, *stream);
    return depot_.purger().Preview(purge, std::ref(progress));
  });
}

grpc::Status AdminService::Purge(Context* context, const v1::PurgeRequest* request,
                                 ProgressStream* stream) {
  const std::string verb = request->erase() ? "purge and erase " : "purge ";
  return Change(*context, verb + Describe(*request), [&]() -> absl::Status {
    KVD_ASSIGN_OR_RETURN(const depot::PurgeRequest purge, PurgeOf(*request, depot_));
    ProgressWriter progress(*context, *stream);
    return depot_.purger().Purge(purge, std::ref(progress));
  });
}

template <typename Request>
grpc::Status AdminService::ChangePins(const Context& context, const Request& request,
                                      ProgressStream& stream) const {
  constexpr bool kPins = std::is_same_v<Request, v1::PinRequest>;
  const v1::ExplainRequest& named = request.prompt().request();
  const std::string what = request.has_prompt() ? "the prompt of " + Quote(named.request_id())
                                                : Describe(request.selection());
  return Change(context, (kPins ? "pin " : "unpin ") + what, [&]() -> absl::Status {
    KVD_ASSIGN_OR_RETURN(const depot::Selection selection,
                         request.has_prompt() ? depot_.PromptOf(named.request_id(), named.tenant(),
                                                                request.prompt().tokens())
                                              : SelectionOf(request.selection(), depot_));
    ProgressWriter progress(context, stream);
    depot::OperatorPins& pins = depot_.pins();
    return kPins ? pins.Pin(selection, std::ref(progress))
                 : pins.Unpin(selection, std::ref(progress));
  });
}

grpc::Status AdminService::Pin(Context* context, const v1::PinRequest* request,
                               ProgressStream* stream) {
  return ChangePins(*context, *request, *stream);
}

grpc::Status AdminService::Unpin(Context* context, const v1::UnpinRequest* request,
                                 ProgressStream* stream) {
  return ChangePins(*context, *request, *stream);
}

grpc::Status AdminService::Flush(Context* context, const v1::FlushRequest* /*request*/,
                                 ProgressStream* stream) {
  return Change(*context, "flush", [&] {
    ProgressWriter progress(*context, *stream);
    return depot_.Flush(std::ref(progress));
  });
}

grpc::Status AdminService::Drain(Context* context, const v1::DrainRequest* /*request*/,
                                 ProgressStream* stream) {
  return Change(*context, "drain", [&] {
    ProgressWriter progress(*context, *stream);
    return depot_.Drain(std::ref(progress));
  });
}

grpc::Status AdminService::Resume(Context* context, const v1::ResumeRequest* /*request*/,
                                  v1::ResumeResponse* /*response*/) {
  return Change(*context, "resume", [&] {
    depot_.Resume();
    return absl::OkStatus();
  });
}

template <typename Request>
grpc::Status AdminService::ChangeQuota(const Context& context, const Request& request,
                                       v1::SetQuotaResponse& response) const {
  using Tier = depot::Quotas::Tier;
  constexpr bool kOnDisk = std::is_same_v<Request, v1::SetDiskQuotaRequest>;
  const std::string& name = request.tenant();
  std::optional<uint64_t> quota;
  if (request.has_quota_bytes()) quota = request.quota_bytes();
  const std::string what = fmt::format("set the {}quota of {} to {}", kOnDisk ? "disk " : "",
                                       Quote(name), quota ? FormatBytes(*quota) : "none");
  return Change(context, what, [&]() -> absl::Status {
    KVD_RETURN_IF_ERROR(CheckIsTenant(*daemon_.settings(), name));
    KVD_RETURN_IF_ERROR(depot_.SetQuota({name, kOnDisk ? Tier::kDisk : Tier::kHostPool}, quota));
    response.mutable_tenant()->set_name(name);
    const v1::GetStatusResponse status = ReportStatus(daemon_);
    for (const v1::TenantStatus& tenant : status.tenants()) {
      if (tenant.name() == name) *response.mutable_tenant() = tenant;
    }
    return absl::OkStatus();
  });
}

grpc::Status AdminService::SetQuota(Context* context, const v1::SetQuotaRequest* request,
                                    v1::SetQuotaResponse* response) {
  return ChangeQuota(*context, *request, *response);
}

grpc::Status AdminService::SetDiskQuota(Context* context, const v1::SetDiskQuotaRequest* request,
                                        v1::SetQuotaResponse* response) {
  return ChangeQuota(*context, *request, *response);
}

grpc::Status AdminService::Resize(Context* context, const v1::ResizeRequest* request,
                                  ProgressStream* stream) {
  return Change(
      *context, "resize the host pool to " + Quote(request->size()), [&]() -> absl::Status {
        KVD_ASSIGN_OR_RETURN(const uint64_t bytes, config::ReadPoolSize({{request->size()}}));
        ProgressWriter progress(*context, *stream);
        return depot_.Resize(bytes, std::ref(progress));
      });
}

grpc::Status AdminService::DetachWorker(Context* context, const v1::DetachWorkerRequest* request,
                                        v1::DetachWorkerResponse* /*response*/) {
  return Change(*context, fmt::format("detach worker {}", request->id()), [&] {
    Key token{};
    for (const auto& attachment : depot_.Attachments()) {
      if (attachment->holder.attachment == request->id()) token = attachment->token;
    }
    const auto unmapped = std::make_shared<absl::Notification>();
    if (!depot_.Detach(token, [unmapped] { unmapped->Notify(); }).ok()) {
      return absl::NotFoundError(
          fmt::format("there is no worker {}; `kvdepot workers` lists them", request->id()));
    }
    unmapped->WaitForNotification();
    return absl::OkStatus();
  });
}

grpc::Status AdminService::SetLogLevel(Context* context, const v1::SetLogLevelRequest* request,
                                       v1::SetLogLevelResponse* /*response*/) {
  return Change(*context, "set the log level to " + Quote(request->level()),
                [&] { return service::SetLogLevel(request->level()); });
}

grpc::Status AdminService::Reload(Context* context, const v1::ReloadRequest* /*request*/,
                                  v1::ReloadResponse* response) {
  return Change(*context, "reload the settings", [&]() -> absl::Status {
    KVD_ASSIGN_OR_RETURN(*response, reloader_.Reload(door_));
    return absl::OkStatus();
  });
}

}  // namespace kvdepot::service
