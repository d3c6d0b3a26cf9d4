// The daemon's state, as the messages that operators get.

#pragma once

#include "kvdepot/v1/admin.pb.h"
#include "server/service/daemon.h"

namespace kvdepot::service {

v1::GetStatusResponse ReportStatus(const Daemon& daemon);
v1::ListWorkersResponse ReportWorkers(depot::Depot& depot);
v1::ListNamespacesResponse ReportNamespaces(const Daemon& daemon);

// These two need no running daemon.
v1::GetSettingsResponse ReportSettings(const config::Settings& settings);
v1::DiagnoseResponse ReportDiagnosis(const config::Settings& settings);

}  // namespace kvdepot::service
