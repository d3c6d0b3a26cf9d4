// Checks an attach request, maps the memory that it names, and describes the result.

#pragma once

#include <span>

#include "common/unique_fd.h"
#include "kvdepot/v1/cache.pb.h"
#include "server/depot/devices.h"
#include "server/depot/options.h"
#include "server/depot/requests.h"

namespace kvdepot::service {

// Who the message claims to be.
absl::StatusOr<depot::Identity> IdentityOf(const v1::AttachRequest& message);

// All but the identity. `descriptors` are those under the message's ticket. Every tensor of the
// result has been checked against the true size of its region. Slow.
absl::StatusOr<depot::AttachRequest> Import(const v1::AttachRequest& message,
                                            std::span<const UniqueFd> descriptors,
                                            depot::Devices& devices);

v1::AttachResponse ToMessage(const depot::Attachment& attachment, const depot::Options& options,
                             const std::string& boot_id);

}  // namespace kvdepot::service
