// What an operator's message selects.

#pragma once

#include "kvdepot/v1/admin.pb.h"
#include "server/depot/depot.h"

namespace kvdepot::service {

absl::StatusOr<depot::Selection> SelectionOf(const v1::Selection& message, depot::Depot& depot);
absl::StatusOr<depot::PurgeRequest> PurgeOf(const v1::PurgeRequest& message, depot::Depot& depot);

// For the log, which must not show a salt.
std::string Describe(const v1::Selection& selection);
std::string Describe(const v1::PurgeRequest& request);

}  // namespace kvdepot::service
