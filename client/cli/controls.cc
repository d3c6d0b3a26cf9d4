// kvdepot quota, resize, flush, drain, resume, detach, log-level and reload.

#include <absl/strings/str_join.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

using client::Admin;
using Stub = Admin::Stub;

// For calls that evict or unmap before they answer.
constexpr auto kSlowCall = std::chrono::minutes(2);

struct ControlArguments {
  std::optional<std::string> tenant;
  std::optional<std::string> size;
  absl::Duration timeout = absl::Minutes(10);
  uint64_t worker = 0;
  std::optional<std::string> level;
};

absl::Status SetQuota(const std::string& tenant, const std::string& size, const Admin& admin) {
  v1::SetQuotaRequest request;
  request.set_tenant(tenant);
  if (size != "none") {
    KVD_ASSIGN_OR_RETURN(const uint64_t bytes, ParseBytes(size));
    // A forgotten unit would empty the tenant's cache.
    if (bytes > 0 && bytes < 1024) return InvalidArgument("{} has no unit; add one", Quote(size));
    request.set_quota_bytes(bytes);
  }
  return admin.Call(&Stub::SetQuota, request, kSlowCall).status();
}

absl::Status Quota(const ControlArguments& arguments, const Admin& admin, bool json) {
  if (arguments.tenant && arguments.size) {
    KVD_RETURN_IF_ERROR(SetQuota(*arguments.tenant, *arguments.size, admin));
  }
  KVD_ASSIGN_OR_RETURN(const auto status, admin.Call(&Stub::GetStatus));
  Json list = Json::array();
  Table table({"TENANT", ">USED", ">QUOTA", ">FULL"});
  for (const v1::TenantStatus& tenant : status.tenants()) {
    if (arguments.tenant && tenant.name() != arguments.tenant) continue;
    list.push_back(ToJson(tenant));
    table.Add({Printable(tenant.name()), FormatBytes(tenant.used_bytes()),
               tenant.has_quota_bytes() ? FormatBytes(tenant.quota_bytes()) : "none",
               Percent(tenant.used_bytes(), tenant.quota_bytes())});
  }
  PrintResult(json, {{"tenants", list}},
              list.empty() ? "No quota, and no objects." : table.Render());
  return absl::OkStatus();
}

template <typename Request>
absl::StatusOr<v1::Progress> Await(Admin::Streaming<Request, v1::Progress> method,
                                   const Request& request, const char* doing,
                                   const ControlArguments& arguments, const Admin& admin) {
  absl::StatusOr<v1::Progress> total = CallWithProgress(
      admin, method, request, doing, absl::ToChronoMilliseconds(arguments.timeout));
  if (!absl::IsDeadlineExceeded(total.status())) return total;
  return absl::DeadlineExceededError(
      fmt::format("still {} after {}; run it again, with a longer --timeout", doing,
                  absl::FormatDuration(arguments.timeout)));
}

absl::Status Resize(const ControlArguments& arguments, const Admin& admin, bool json) {
  v1::ResizeRequest request;
  request.set_size(Printable(arguments.size.value_or("")));
  KVD_RETURN_IF_ERROR(Await(&Stub::Resize, request, "resizing", arguments, admin).status());
  KVD_ASSIGN_OR_RETURN(const auto status, admin.Call(&Stub::GetStatus));
  const v1::HostPoolStatus& pool = status.host_pool();
  PrintResult(json, ToJson(pool),
              fmt::format("The host pool has {}, with {} in use. To keep that size after a "
                          "restart, set host_pool.size too.",
                          FormatBytes(pool.capacity_bytes()), FormatBytes(pool.used_bytes())));
  return absl::OkStatus();
}

template <typename Request>
absl::Status AwaitFlush(Admin::Streaming<Request, v1::Progress> method, const char* doing,
                        const char* done, const ControlArguments& arguments, const Admin& admin,
                        bool json) {
  KVD_ASSIGN_OR_RETURN(const v1::Progress total, Await(method, {}, doing, arguments, admin));
  PrintResult(json, {{"objects", total.objects()}, {"bytes", total.bytes()}},
              fmt::format("{} Lower tiers have {} from the host pool; {} had to be written.", done,
                          Counted(total.objects(), "object"), FormatBytes(total.bytes())));
  return absl::OkStatus();
}

absl::Status Flush(const ControlArguments& arguments, const Admin& admin, bool json) {
  return AwaitFlush(&Stub::Flush, "flushing", "Flushed.", arguments, admin, json);
}

absl::Status Drain(const ControlArguments& arguments, const Admin& admin, bool json) {
  return AwaitFlush(&Stub::Drain, "draining",
                    "Drained: lookups miss and stores are shed until `kvdepot resume`.", arguments,
                    admin, json);
}

absl::Status Resume(const ControlArguments& /*arguments*/, const Admin& admin, bool json) {
  KVD_RETURN_IF_ERROR(admin.Call(&Stub::Resume).status());
  PrintResult(json, Json::object(), "The daemon serves again.");
  return absl::OkStatus();
}

absl::Status Detach(const ControlArguments& arguments, const Admin& admin, bool json) {
  v1::DetachWorkerRequest request;
  request.set_id(arguments.worker);
  KVD_RETURN_IF_ERROR(admin.Call(&Stub::DetachWorker, request, kSlowCall).status());
  PrintResult(
      json, {{"id", arguments.worker}},
      fmt::format("Worker {} is detached and unmapped. If it is running, it will attach again.",
                  arguments.worker));
  return absl::OkStatus();
}

absl::Status LogLevel(const ControlArguments& arguments, const Admin& admin, bool json) {
  if (arguments.level) {
    v1::SetLogLevelRequest request;
    request.set_level(*arguments.level);
    KVD_RETURN_IF_ERROR(admin.Call(&Stub::SetLogLevel, request).status());
  }
  KVD_ASSIGN_OR_RETURN(const auto status, admin.Call(&Stub::GetStatus));
  PrintResult(json, {{"level", status.log_level()}}, status.log_level());
  return absl::OkStatus();
}

absl::Status Reload(const ControlArguments& /*arguments*/, const Admin& admin, bool json) {
  KVD_ASSIGN_OR_RETURN(const auto changes, admin.Call(&Stub::Reload, {}, kSlowCall));
  const std::string applied = absl::StrJoin(changes.applied(), ", ");
  PrintResult(json, ToJson(changes),
              applied.empty() ? "Nothing has changed." : "Changed: " + applied);
  if (changes.need_restart().empty()) return absl::OkStatus();
  return absl::FailedPreconditionError("these keep their old values until a restart: " +
                                       absl::StrJoin(changes.need_restart(), ", "));
}

}  // namespace

void AddControls(Menu& menu) {
  const auto arguments = std::make_shared<ControlArguments>();
  const auto add = [&](const Menu::Entry& entry, auto run) -> CLI::App& {
    return menu.AddAdmin(entry, [arguments, run](const Admin& admin, bool json) {
      return run(*arguments, admin, json);
    });
  };
  CLI::App& quota = add({"quota",
                         "Show the tenants' quotas, or set one until a restart",
                         {"quota", "quota chat 16GiB", "quota chat none"}},
                        Quota);
  quota.add_option("tenant", arguments->tenant, "The tenant's name");
  quota.add_option("size", arguments->size, "Its share of the host pool, or none");

  CLI::App& resize = add({"resize",
                          "Grow or shrink the host pool while the daemon serves",
                          {"resize 256GiB", "resize 40%"}},
                         Resize);
  resize.add_option("size", arguments->size, "A size, or a share of the machine's memory")
      ->required();

  for (CLI::App* app :
       {&resize,
        &add({"flush",
              "Wait for the stores under way, and write the host pool to the lower tiers",
              {"flush"}},
             Flush),
        &add({"drain", "Take no new work, finish what is left, and flush", {"drain --timeout 1m"}},
             Drain)}) {
    AddDuration(*app, "--timeout", arguments->timeout, "How long to wait");
  }
  add({"resume", "Serve again after a drain", {"resume"}}, Resume);
  add({"detach", "Free the leases and the memory that a stuck worker holds", {"detach 7"}}, Detach)
      .add_option("id", arguments->worker, "From `kvdepot workers`")
      ->required();
  add({"log-level", "Show the log level, or set it until a restart", {"log-level debug"}}, LogLevel)
      .add_option("level", arguments->level, "debug, info, warning or error");
  add({"reload",
       "Apply new tenants, tokens, certificates and timeouts from the settings",
       {"reload"}},
      Reload);
}

}  // namespace kvdepot::cli
