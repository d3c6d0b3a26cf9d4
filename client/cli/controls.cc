// kvdepot quota, resize, flush, drain, resume, detach, log-level and reload.

#include <absl/strings/str_join.h>

#include "client/cli/commands.h"
#include "client/cli/names.h"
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
  bool disk = false;
  bool unlisted = false;
  absl::Duration timeout = absl::Minutes(10);
  uint64_t worker = 0;
  std::optional<std::string> level;
};

template <typename Request>
absl::Status SetQuota(Admin::Unary<Request, v1::SetQuotaResponse> method, const std::string& tenant,
                      const std::string& size, const Admin& admin) {
  Request request;
  request.set_tenant(tenant);
  if (size != "none") {
    KVD_ASSIGN_OR_RETURN(const uint64_t bytes, ParseBytes(size));
    // A forgotten unit would empty the tenant's cache.
    if (bytes > 0 && bytes < 1024) return InvalidArgument("{} has no unit; add one", Quote(size));
    request.set_quota_bytes(bytes);
  }
  return admin.Call(method, request, kSlowCall).status();
}

absl::Status Quota(const ControlArguments& arguments, const Admin& admin, bool json) {
  if (arguments.tenant && !arguments.unlisted) {
    KVD_ASSIGN_OR_RETURN(const Names names, Names::Fetch(admin));
    if (const absl::Status known =
            names.CheckTenant(*arguments.tenant, Names::Unknown::kRefuseTypos);
        !known.ok()) {
      return {known.code(), MessageOf(known) + ", and --unlisted is for a new one"};
    }
  }
  if (arguments.tenant && arguments.size) {
    KVD_RETURN_IF_ERROR(
        arguments.disk ? SetQuota(&Stub::SetDiskQuota, *arguments.tenant, *arguments.size, admin)
                       : SetQuota(&Stub::SetQuota, *arguments.tenant, *arguments.size, admin));
  }
  KVD_ASSIGN_OR_RETURN(const auto status, admin.Call(&Stub::GetStatus));
  const bool has_disk = std::ranges::count(status.tiers(), "disk", &v1::TierStatus::name) > 0;
  std::vector<std::string> headings = {"TENANT", ">USED", ">QUOTA", ">FULL"};
  if (has_disk) headings.insert(headings.end(), {">ON DISK", ">QUOTA", ">FULL"});
  Json list = Json::array();
  Table table(headings);
  for (const v1::TenantStatus& tenant : status.tenants()) {
    if (arguments.tenant && tenant.name() != arguments.tenant) continue;
    list.push_back(ToJson(tenant));
    std::vector<std::string> cells = {Printable(tenant.name())};
    const auto add = [&](uint64_t used, bool has_quota, uint64_t quota) {
      cells.insert(cells.end(), {FormatBytes(used), has_quota ? FormatBytes(quota) : "none",
                                 Percent(used, quota)});
    };
    add(tenant.used_bytes(), tenant.has_quota_bytes(), tenant.quota_bytes());
    if (has_disk)
      add(tenant.disk_used_bytes(), tenant.has_disk_quota_bytes(), tenant.disk_quota_bytes());
    table.Add(std::move(cells));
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

std::string_view Explain(std::string_view drop_reason) {
  static const std::map<std::string_view, std::string_view> kTexts = {
      {"evicted", "they left the host pool before their write"},
      {"no_head", "the tier lacks an earlier chunk of their prompt"},
      {"queue_full", "too many were waiting for the tier"},
      {"over_budget", "disk.daily_writes was spent"},
      {"no_room", "disk.size or the tenant's disk quota is too small for them"},
      {"purged", "they or their prompt's head may be older than a purge"},
      {"local_only", "they or their prompt's head came from this daemon's disk or an earlier pool"},
      {"failed", "the tier was down or did not answer"}};
  const auto found = kTexts.find(drop_reason);
  return found == kTexts.end() ? "see docs/tiers.md" : found->second;
}

template <typename Request>
absl::Status AwaitFlush(Admin::Streaming<Request, v1::Progress> method, const char* doing,
                        const char* done, const ControlArguments& arguments, const Admin& admin,
                        bool json) {
  KVD_ASSIGN_OR_RETURN(const v1::Progress total, Await(method, {}, doing, arguments, admin));
  std::string text =
      fmt::format("{} Lower tiers have {} from the host pool; {} had to be written.", done,
                  Counted(total.objects(), "object"), FormatBytes(total.bytes()));
  Json left_out = Json::array();
  for (const v1::LeftOut& some : total.left_out()) {
    left_out.push_back(ToJson(some));
    text +=
        fmt::format("\n{} the {} tier: {} ({}: {}).",
                    some.earlier() ? "Dropped before this flush by" : "Left out of", some.tier(),
                    Counted(some.objects(), "object"), some.reason(), Explain(some.reason()));
  }
  PrintResult(
      json, {{"objects", total.objects()}, {"bytes", total.bytes()}, {"left_out", left_out}}, text);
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
  CLI::App& quota =
      add({"quota",
           "Show the tenants' quotas, or set one",
           {"quota", "quota chat 16GiB", "quota chat 1TiB --disk", "quota chat none"}},
          Quota);
  quota.add_option("tenant", arguments->tenant, "The tenant's name");
  quota.add_option("size", arguments->size, "Its share of the host pool, or none");
  quota.add_flag("--disk", arguments->disk, "Set its share of the disk tier instead");
  quota.add_flag("--unlisted", arguments->unlisted,
                 "Accept a tenant that the daemon does not know yet");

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
