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

namespace kvdepot::service {
namespace {

// Each takes a thread, and some must be left for other calls.
constexpr int kMostWatchers = 16;
constexpr size_t kMostQuotas = 4096;

absl::StatusOr<depot::Selection> SelectionOf(const v1::Selection& message, depot::Ledger& ledger) {
  if (message.all() != (message.tenant().empty() && message.namespace_ids().empty())) {
    return InvalidArgument("set all, or else namespace_ids or tenant");
  }
  if (message.all()) return depot::Selection();
  if (message.namespace_ids().empty()) return depot::Selection{.tenant = message.tenant()};

  std::map<Key, std::string> known;
  for (const depot::Ledger::Entry& entry : ledger.List())
    known[entry.account->id] = entry.account->tenant;
  std::map<Key, std::string> named;
  for (const std::string& hex : message.namespace_ids()) {
    const std::optional<Key> id = KeyFromHex(hex);
    if (!id) return InvalidArgument("{} is no namespace id; give all 32 digits", Quote(hex));
    const std::string& tenant = known.try_emplace(*id, message.tenant()).first->second;
    if (tenant.empty() || (!message.tenant().empty() && tenant != message.tenant())) {
      return absl::NotFoundError(
          fmt::format("namespace {} is unknown, or another tenant's; name its tenant", hex));
    }
    named[*id] = tenant;
  }
  return depot::Selection{.namespaces = std::move(named)};
}

std::string Describe(const v1::Selection& selection) {
  if (selection.all()) return "everything";
  if (selection.namespace_ids().empty()) return "tenant " + Quote(selection.tenant());
  return "namespaces " + Quote(absl::StrJoin(selection.namespace_ids(), " "));
}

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
  return Read(*context, [&] { *response = ReportNamespaces(depot_); });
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
  const absl::Cleanup leave = [this] { --watchers_; };
  if (++watchers_ > kMostWatchers) {
    return {grpc::RESOURCE_EXHAUSTED,
            fmt::format("{} readers are watching events, which is the limit", kMostWatchers)};
  }
  return Read(*context, [&] { StreamEvents(depot_, *request, *context, *stream); });
}

grpc::Status AdminService::RunOnLedger(const Context& context, const char* name, LedgerJob job,
                                       const v1::Selection& selection,
                                       ProgressStream& stream) const {
  return Change(context, fmt::format("{} {}", name, Describe(selection)), [&]() -> absl::Status {
    KVD_ASSIGN_OR_RETURN(const depot::Selection parsed, SelectionOf(selection, depot_.ledger()));
    ProgressWriter progress(context, stream);
    return (depot_.ledger().*job)(parsed, std::ref(progress));
  });
}

grpc::Status AdminService::Purge(Context* context, const v1::PurgeRequest* request,
                                 ProgressStream* stream) {
  return RunOnLedger(*context, "purge", &depot::Ledger::Purge, request->selection(), *stream);
}

grpc::Status AdminService::Pin(Context* context, const v1::PinRequest* request,
                               ProgressStream* stream) {
  return RunOnLedger(*context, "pin", &depot::Ledger::Pin, request->selection(), *stream);
}

grpc::Status AdminService::Unpin(Context* context, const v1::UnpinRequest* request,
                                 ProgressStream* stream) {
  return RunOnLedger(*context, "unpin", &depot::Ledger::Unpin, request->selection(), *stream);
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

grpc::Status AdminService::SetQuota(Context* context, const v1::SetQuotaRequest* request,
                                    v1::SetQuotaResponse* response) {
  const std::string& name = request->tenant();
  std::optional<uint64_t> quota;
  if (request->has_quota_bytes()) quota = request->quota_bytes();
  const std::string what =
      fmt::format("set the quota of {} to {}", Quote(name), quota ? FormatBytes(*quota) : "none");
  return Change(*context, what, [&]() -> absl::Status {
    KVD_RETURN_IF_ERROR(CheckIsTenant(*daemon_.settings(), name));
    const auto tenants = depot_.cache().GetReport().tenants;
    if (tenants.size() >= kMostQuotas && !tenants.contains(name)) {
      return absl::ResourceExhaustedError("there are too many tenants; lift unused quotas");
    }
    depot_.SetQuota(name, quota);
    *response->mutable_tenant() = ReportTenant(name, depot_.cache().GetReport().tenants[name]);
    return absl::OkStatus();
  });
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
