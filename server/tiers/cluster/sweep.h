#pragma once

#include "server/tiers/cluster/session.h"

namespace kvdepot::tiers::cluster {

// The servers that hold keys: a lone one, or each primary of a cluster.
absl::StatusOr<std::vector<std::shared_ptr<Node>>> Primaries(Servers& servers, Session& session,
                                                             absl::Time deadline);

// Reads the header of every value on every primary, and for kErase deletes those that are selected.
absl::StatusOr<Amount> SweepValues(Servers& servers, Session& session, const Sweep& sweep);

}  // namespace kvdepot::tiers::cluster
