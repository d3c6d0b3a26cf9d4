// The purge tokens of a cluster tier: a key each, made by whichever daemon first misses it.

#pragma once

#include "server/tiers/cluster/session.h"

namespace kvdepot::tiers::cluster {

absl::StatusOr<std::vector<Lineage>> FetchLineages(const Servers& servers, Session& session,
                                                   std::span<const Scope> scopes,
                                                   absl::Time deadline);

// Succeeds only once all connected replicas have the change, so that a failover cannot undo it.
absl::Status RenewToken(const Servers& servers, Session& session, const Key& id,
                        absl::Time deadline);

}  // namespace kvdepot::tiers::cluster
