// What the daemon has learnt from lookups, as operators get it.

#pragma once

#include "kvdepot/v1/admin.pb.h"
#include "server/depot/depot.h"

namespace kvdepot::service {

// The totals by model, and their sums.
void FillTotals(const depot::Depot::Report& report, v1::GetStatusResponse& status);

// Unset unless the namespace has been written for long without a hit, and its engine's own cache
// does not account for that.
std::optional<std::string> NeverHitWarning(const depot::Account& account, uint64_t pool_bytes);

v1::ExplainResponse ReportLookups(std::span<const depot::Observer::Record> lookups);
v1::GetSizingResponse ReportSizing(const replay::Curve& curve);

}  // namespace kvdepot::service
