// Who may do what, beyond the permissions of the sockets. docs/access.md has the rules.

#pragma once

#include "server/config/settings.h"
#include "server/depot/attachment.h"

namespace kvdepot::service {

// Fails if no worker could be this tenant.
absl::Status CheckIsTenant(const config::Settings& settings, const std::string& name);

// The tenant that a worker gets, given the one that it claims.
absl::StatusOr<std::string> VerifyTenant(const config::Settings& settings,
                                         const depot::Identity& claimed, const std::string& token);

enum class Door { kAdminSocket, kTcp };
enum class Right { kRead, kChange };

// `authorization` is the header of that name, or empty. TLS has checked any client certificate.
absl::Status Authorise(const config::Settings& settings, Door door, Right right,
                       std::string_view authorization);

}  // namespace kvdepot::service
