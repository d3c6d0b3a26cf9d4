#include "server/service/access.h"

#include <absl/strings/match.h>

#include "common/hash.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::service {
namespace {

// Compares digests, so that the time it takes tells nothing of the secret.
bool IsSecret(std::string_view given, const std::string& secret) {
  return !secret.empty() && Hasher().Add(given).Finish() == Hasher().Add(secret).Finish();
}

bool HasUser(const config::Tenant& tenant, const std::optional<ucred>& process) {
  return process && std::ranges::find(tenant.users, process->uid) != tenant.users.end();
}

// A token outranks a user. One that is wrong never falls back to another tenant's cache.
absl::StatusOr<std::string> TenantBoundTo(const config::Settings& settings,
                                          const std::optional<ucred>& process,
                                          const std::string& token) {
  std::vector<std::string> names;
  for (const auto& [name, tenant] : settings.tenants) {
    if (token.empty() ? HasUser(tenant, process) : IsSecret(token, tenant.token)) {
      names.push_back(name);
    }
  }
  if (names.size() == 1) return names.front();
  if (names.empty() && token.empty()) return "default";
  return absl::PermissionDeniedError(
      names.empty() ? "token is no tenant's; check it against the daemon's settings"
                    : "tenant is empty, and this worker may use several; name one");
}

}  // namespace

absl::Status CheckIsTenant(const config::Settings& settings, const std::string& name) {
  if (name.empty() || name.size() > limits::kNameBytes) {
    return InvalidArgument("a tenant's name has 1 to {} bytes", limits::kNameBytes);
  }
  if (settings.tenants.empty() || settings.tenants.contains(name)) return absl::OkStatus();
  return absl::NotFoundError(fmt::format(
      "tenant {} is not in the daemon's settings; name one that is, or add it under `tenants`",
      Quote(name)));
}

absl::StatusOr<std::string> VerifyTenant(const config::Settings& settings,
                                         const depot::Identity& claimed, const std::string& token) {
  std::string name = claimed.tenant;
  if (name.empty()) {
    KVD_ASSIGN_OR_RETURN(name, TenantBoundTo(settings, claimed.process, token));
  }
  if (const absl::Status status = CheckIsTenant(settings, name); !status.ok()) {
    return absl::PermissionDeniedError(status.message());
  }
  if (settings.tenants.empty()) return name;

  const config::Tenant& tenant = settings.tenants.at(name);
  if ((tenant.users.empty() && tenant.token.empty()) || HasUser(tenant, claimed.process) ||
      IsSecret(token, tenant.token)) {
    return name;
  }
  return absl::PermissionDeniedError(
      fmt::format("{} may not use tenant {}; give its token, or run as one of its users",
                  claimed.process ? fmt::format("user {}", claimed.process->uid)
                                  : "a worker without a descriptor_ticket has no known user, and",
                  Quote(name)));
}

absl::Status Authorise(const config::Settings& settings, Door door, Right right,
                       std::string_view authorization) {
  const std::string scheme = "Bearer ";
  const bool is_bearer = absl::StartsWithIgnoreCase(std::string(authorization), scheme);
  const std::string_view token = is_bearer ? authorization.substr(scheme.size()) : "";
  const std::string& admin_token = settings.access.admin_token;
  if (IsSecret(token, admin_token)) return absl::OkStatus();

  if (door == Door::kTcp && !settings.tcp.token.empty() && !IsSecret(token, settings.tcp.token)) {
    return absl::UnauthenticatedError("the token is missing or wrong; give the daemon's tcp.token");
  }
  if (right == Right::kRead) return absl::OkStatus();
  if (!admin_token.empty()) {
    return absl::PermissionDeniedError("this changes the daemon; give its access.admin_token");
  }
  if (door == Door::kAdminSocket) return absl::OkStatus();
  return absl::PermissionDeniedError(
      "calls over TCP can only read; use the admin socket, or set access.admin_token");
}

}  // namespace kvdepot::service
