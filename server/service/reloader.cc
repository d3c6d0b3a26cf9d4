#include "server/service/reloader.h"

#include <absl/cleanup/cleanup.h>
#include <spdlog/spdlog.h>

#include "common/status.h"
#include "common/text.h"
#include "server/config/keys.h"
#include "server/config/reload.h"
#include "server/service/logging.h"

namespace kvdepot::service {
namespace {

// Who may attach as this tenant; unset if nobody may.
std::optional<std::pair<std::vector<uid_t>, std::string>> RuleOf(const config::Settings& settings,
                                                                 const std::string& name) {
  const auto found = settings.tenants.find(name);
  if (found == settings.tenants.end() && !settings.tenants.empty()) return std::nullopt;
  const config::Tenant tenant = found == settings.tenants.end() ? config::Tenant() : found->second;
  return std::pair(tenant.users, tenant.token);
}

}  // namespace

absl::StatusOr<v1::ReloadResponse> Reloader::Reload(Door door) {
  // It cannot wait: the other may be waiting for this call to end, to close its listener.
  if (!daemon_.started || reloading_.test_and_set()) {
    return absl::AbortedError("the daemon is starting, stopping or reloading; try again");
  }
  const absl::Cleanup end = [this] { reloading_.clear(); };
  absl::StatusOr<v1::ReloadResponse> response = ReadAndApply(door);
  if (!response.ok()) return response;
  spdlog::info("reloaded the settings; {} changed", response->applied_size());
  for (const std::string& key : response->applied()) spdlog::info("{} has changed", key);
  for (const std::string& key : response->need_restart()) {
    spdlog::warn("{} keeps its old value until a restart", key);
  }
  return response;
}

absl::StatusOr<v1::ReloadResponse> Reloader::ReadAndApply(Door door) {
  const std::shared_ptr<const config::Settings> before = daemon_.settings();
  KVD_ASSIGN_OR_RETURN(const config::Settings fresh, read_());
  KVD_ASSIGN_OR_RETURN(const config::Settings after, config::WithReloadable(*before, fresh));

  v1::ReloadResponse response;
  bool reopens_tcp = false;
  for (const std::string& key : config::Differences(*before, after)) {
    response.add_applied(Printable(key));
    reopens_tcp |= key.starts_with("tcp.") || key == "access.admin_token";
  }
  const bool has_size =
      fresh.depot.host_pool_bytes == daemon_.SettingsAfterResize().depot.host_pool_bytes;
  for (const std::string& key : config::Differences(after, fresh)) {
    if (key != "host_pool.size" || !has_size) response.add_need_restart(key);
  }
  if (reopens_tcp && door == Door::kTcp) {
    return absl::FailedPreconditionError(
        "a new token or certificate would end this connection; reload on the admin socket, or "
        "send SIGHUP");
  }

  daemon_.SetSettings(after);
  daemon_.depot.Configure(after.depot, after.TenantLimits());
  ApplyToTenants(*before, after);
  if (after.log_level != before->log_level) {
    KVD_RETURN_IF_ERROR(SetLogLevel(config::LogLevelNames()[static_cast<size_t>(after.log_level)]));
  }
  if (reopens_tcp) KVD_RETURN_IF_ERROR(reopen_tcp_());
  return response;
}

void Reloader::ApplyToTenants(const config::Settings& before, const config::Settings& after) {
  // A worker that is detached attaches again at once, and is then checked against the new rule.
  for (const auto& attachment : daemon_.depot.Attachments()) {
    const std::string& tenant = attachment->identity.tenant;
    if (RuleOf(before, tenant) != RuleOf(after, tenant)) {
      daemon_.depot.Detach(attachment->token).IgnoreError();
    }
  }
}

}  // namespace kvdepot::service
