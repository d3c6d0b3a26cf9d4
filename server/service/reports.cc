#include "server/service/reports.h"

#include <set>

#include "common/status.h"
#include "proto/namespace_message.h"
#include "server/config/keys.h"
#include "server/doctor/checks.h"
#include "server/service/logging.h"
#include "server/service/traffic_reports.h"

namespace kvdepot::service {
namespace {

uint64_t SecondsSince(cache::Clock::time_point start) {
  return (cache::Clock::now() - start) / std::chrono::seconds(1);
}

void FillTenants(depot::Depot& depot, const cache::Cache::Report& cache,
                 v1::GetStatusResponse& status) {
  std::map<std::string, v1::TenantStatus> tenants;
  for (const auto& [name, usage] : cache.tenants) tenants[name].set_used_bytes(usage.bytes);
  for (const auto& [name, bytes] : depot.quotas()) {
    v1::TenantStatus& tenant = tenants[name.first];
    name.second == depot::Quotas::Tier::kDisk ? tenant.set_disk_quota_bytes(bytes)
                                              : tenant.set_quota_bytes(bytes);
  }
  for (const auto& [id, held] : depot.ledger().ListTiers()) {
    if (held.disk_bytes == 0 || held.names.tenant.empty()) continue;
    v1::TenantStatus& tenant = tenants[held.names.tenant];
    tenant.set_disk_used_bytes(tenant.disk_used_bytes() + held.disk_bytes);
  }
  for (auto& [name, tenant] : tenants) {
    tenant.set_name(name);
    *status.add_tenants() = std::move(tenant);
  }
}

void FillKnownNames(const Daemon& daemon, v1::ListNamespacesResponse& list) {
  std::set<std::string> tenants;
  std::set<std::string> models;
  for (const auto& [name, tenant] : daemon.settings()->tenants) tenants.insert(name);
  for (const auto& [name, bytes] : daemon.depot.quotas()) tenants.insert(name.first);
  for (const auto& [id, names] : daemon.depot.directory().entries()) {
    tenants.insert(names.tenant);
    models.insert({names.model, names.display_name});
  }
  models.erase("");
  for (const std::string& name : tenants) list.add_known_tenants(name);
  for (const std::string& name : models) list.add_known_models(name);
}

void FillPools(const depot::Depot::Report& report, v1::GetStatusResponse& status) {
  v1::HostPoolStatus& pool = *status.mutable_host_pool();
  pool.set_capacity_bytes(report.host_pool.capacity_bytes);
  pool.set_ready_bytes(report.host_pool.ready_bytes);
  pool.set_page_locked_bytes(report.host_pool.pinned_bytes);
  pool.set_used_bytes(report.host_pool.used_bytes);
  pool.set_error(MessageOf(report.host_pool.error));

  for (const auto& [info, cache] : report.gpus) {
    v1::GpuStatus& gpu = *status.add_gpus();
    gpu.set_uuid(info.uuid);
    gpu.set_name(info.name);
    gpu.set_staging_bytes(info.staging_bytes);
    gpu.set_cache_bytes(cache.capacity_bytes);
    gpu.set_cache_used_bytes(cache.used_bytes);
    gpu.set_cache_read_bytes(cache.read_bytes);
  }
}

void FillTier(const depot::LowerTier::Report& report, v1::GetStatusResponse& status) {
  v1::TierStatus& tier = *status.add_tiers();
  tier.set_name(report.name);
  tier.set_mode(report.mode);
  tier.set_reachable(report.reachable);
  tier.set_capacity_bytes(report.capacity_bytes);
  tier.set_used_bytes(report.used_bytes);
  tier.set_objects(report.records);
  tier.set_hit_tokens(report.hit_tokens);
  tier.set_read_bytes(report.read_bytes);
  tier.set_written_bytes(report.written_bytes);
  tier.set_read_bytes_per_second(static_cast<uint64_t>(report.read_bytes_per_second));
  const depot::WriteCounts& writes = report.writes;
  tier.set_offered_objects(writes.offered);
  tier.set_written_objects(writes[depot::Fate::kWritten]);
  tier.set_present_objects(writes[depot::Fate::kPresent]);
  tier.set_queued_objects(writes.queued);
  for (const auto& [fate, reason] : depot::kDropReasons) {
    v1::DroppedObjects& dropped = *tier.add_dropped();
    dropped.set_reason(reason);
    dropped.set_objects(writes[fate]);
    tier.set_dropped_objects(tier.dropped_objects() + writes[fate]);
  }
  tier.set_failures(report.failures);
  tier.set_last_error(Printable(MessageOf(report.last_error)));
}

void FillCounts(const depot::Depot::Report& report, const depot::Counters& live,
                v1::GetStatusResponse& status) {
  v1::Holdings& holdings = *status.mutable_holdings();
  holdings.set_instances(report.instances);
  holdings.set_workers(report.attachments);
  holdings.set_mapped_bytes(live.mapped_bytes);
  holdings.set_objects(report.cache.objects);
  holdings.set_in_use_objects(report.cache.pinned_objects);
  holdings.set_leases(report.leases);
  holdings.set_pending_transfers(live.pending.total());
  holdings.set_retentions(report.cache.retentions);
  holdings.set_retained_bytes(report.cache.retained_bytes);

  v1::Counters& counters = *status.mutable_counters();
  counters.set_lookup_tokens(report.lookup_tokens);
  counters.set_hit_tokens(report.hit_tokens);
  counters.set_loaded_bytes(live.loaded_bytes);
  counters.set_stored_bytes(live.stored_bytes);
  counters.set_failed_transfers(live.failed_transfers);
  counters.set_shed_objects(live.shed_objects);
  counters.set_evicted_objects(report.cache.evicted_objects);
  counters.set_declined_objects(report.cache.declined_objects);
  counters.set_dropped_retentions(report.cache.dropped_retentions);
  for (size_t i = 0; !report.tiers.empty() && i < report.abandoned.size(); ++i) {
    v1::AbandonedFetches& abandoned = *counters.add_abandoned_fetches();
    abandoned.set_reason(depot::kAbandonedNames.at(i));
    abandoned.set_fetches(report.abandoned.at(i).fetches);
    abandoned.set_tokens(report.abandoned.at(i).tokens);
  }
}

}  // namespace

v1::GetStatusResponse ReportStatus(const Daemon& daemon) {
  v1::GetStatusResponse status;
  status.set_version(KVDEPOT_VERSION);
  status.set_boot_id(daemon.boot_id);
  status.set_uptime_seconds(SecondsSince(daemon.start));
  status.set_state(daemon.state());
  status.set_log_level(GetLogLevel());
  if (daemon.started) {
    if (daemon.admin_address) status.set_admin_address(daemon.admin_address->text());
    if (daemon.metrics_address) status.set_metrics_address(daemon.metrics_address->text());
  }

  const depot::Depot::Report report = daemon.depot.GetReport();
  FillPools(report, status);
  for (const depot::LowerTier::Report& tier : report.tiers) FillTier(tier, status);
  FillCounts(report, daemon.depot.counters(), status);
  FillTotals(report, status);
  FillTenants(daemon.depot, report.cache, status);
  for (const std::string& warning : report.warnings) status.add_warnings(warning);
  for (const depot::Ledger::Entry& entry : daemon.depot.ledger().List()) {
    if (const auto warning = NeverHitWarning(*entry.account, daemon.depot.pool_bytes()))
      status.add_warnings(*warning);
  }
  return status;
}

v1::ListWorkersResponse ReportWorkers(depot::Depot& depot) {
  v1::ListWorkersResponse list;
  for (const auto& attachment : depot.Attachments()) {
    const depot::Identity& identity = attachment->identity;
    v1::Worker& worker = *list.add_workers();
    worker.set_id(attachment->holder.attachment);
    worker.set_tenant(identity.tenant);
    worker.set_namespace_id(HexOf(attachment->account->id));
    worker.set_model(attachment->account->name());
    worker.set_instance(identity.instance);
    if (const auto rank = attachment->holder.rank) worker.set_rank(*rank);
    if (const auto* device = attachment->memory.device) worker.set_gpu_uuid(device->info().uuid);
    if (identity.process) worker.set_uid(identity.process->uid);
    if (identity.process && identity.process->pid > 0) worker.set_pid(identity.process->pid);
    worker.set_attached_seconds(SecondsSince(attachment->since));
    worker.set_mapped_bytes(attachment->memory.bytes());
    worker.set_pending_transfers(attachment->pending.total());
    worker.set_loaded_bytes(attachment->loaded_bytes);
    worker.set_stored_bytes(attachment->stored_bytes);
  }
  std::ranges::sort(*list.mutable_workers(), {}, &v1::Worker::id);
  return list;
}

v1::ListNamespacesResponse ReportNamespaces(const Daemon& daemon) {
  depot::Depot& depot = daemon.depot;
  std::map<Key, uint64_t> workers;
  for (const auto& attachment : depot.Attachments()) ++workers[attachment->account->id];

  v1::ListNamespacesResponse list;
  std::map<Key, v1::NamespaceStatus> by_id;
  for (const auto& [id, held] : depot.ledger().ListTiers()) {
    v1::NamespaceStatus& status = by_id[id];
    status.set_tenant(held.names.tenant);
    status.mutable_namespace_()->set_model(held.names.model);
    status.mutable_namespace_()->set_revision(held.names.revision);
    status.set_name(held.names.display_name.empty() ? held.names.model : held.names.display_name);
    status.set_disk_bytes(held.disk_bytes);
    status.set_in_cluster(held.in_cluster);
  }
  for (const auto& [account, usage] : depot.ledger().List()) {
    v1::NamespaceStatus& status = by_id[account->id];
    status.set_name(account->name());
    status.set_tenant(account->tenant);
    *status.mutable_namespace_() = rpc::ToMessage(account->name_space);
    status.set_workers(workers[account->id]);
    status.set_objects(usage.objects);
    status.set_used_bytes(usage.bytes);
    status.set_pinned_bytes(usage.held_bytes);
    status.set_hit_tokens(account->hit_tokens);
    status.set_lookup_tokens(account->lookup_tokens);
    status.set_loaded_bytes(account->loaded_bytes);
    status.set_stored_bytes(account->stored_bytes);
    status.set_idle_seconds(SecondsSince(account->last_use));
  }
  for (auto& [id, status] : by_id) {
    status.set_id(HexOf(id));
    *list.add_namespaces() = std::move(status);
  }
  FillKnownNames(daemon, list);
  std::ranges::stable_sort(*list.mutable_namespaces(), std::greater(),
                           &v1::NamespaceStatus::used_bytes);
  return list;
}

v1::GetSettingsResponse ReportSettings(const config::Settings& settings) {
  v1::GetSettingsResponse list;
  for (const config::ShownSetting& shown : config::Show(settings)) {
    v1::GetSettingsResponse::Setting& setting = *list.add_settings();
    setting.set_key(Printable(shown.key));
    setting.set_value(Printable(shown.value));
    setting.set_origin(shown.origin);
  }
  return list;
}

v1::DiagnoseResponse ReportDiagnosis(const config::Settings& settings) {
  constexpr std::array kResults = {"ok", "warning", "failed"};
  v1::DiagnoseResponse diagnosis;
  for (const doctor::Finding& found : doctor::Examine(settings)) {
    v1::Finding& finding = *diagnosis.add_findings();
    finding.set_check(found.check);
    finding.set_result(kResults.at(static_cast<size_t>(found.result)));
    finding.set_detail(found.detail);
    finding.set_fix(found.fix);
  }
  diagnosis.set_gpu_bytes_to_leave(settings.depot.gpu_bytes());
  return diagnosis;
}

}  // namespace kvdepot::service
