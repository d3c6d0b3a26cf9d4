#include "server/service/admin_service.h"

#include "common/status.h"

namespace kvdepot::service {

grpc::Status AdminService::GetStatus(grpc::ServerContext* /*context*/,
                                     const v1::GetStatusRequest* /*request*/,
                                     v1::GetStatusResponse* response) {
  const depot::Depot::Report report = depot_.GetReport();
  const depot::Counters& live = depot_.counters();
  response->set_version(KVDEPOT_VERSION);
  response->set_boot_id(boot_id_);
  response->set_uptime_seconds((cache::Clock::now() - start_) / std::chrono::seconds(1));

  v1::HostPoolStatus& pool = *response->mutable_host_pool();
  pool.set_capacity_bytes(report.host_pool.capacity_bytes);
  pool.set_ready_bytes(report.host_pool.ready_bytes);
  pool.set_pinned_bytes(report.host_pool.pinned_bytes);
  pool.set_used_bytes(report.host_pool.used_bytes);
  pool.set_error(MessageOf(report.host_pool.error));

  for (const transfer::DeviceInfo& info : report.gpus) {
    v1::GpuStatus& gpu = *response->add_gpus();
    gpu.set_uuid(info.uuid);
    gpu.set_name(info.name);
    gpu.set_pool_bytes(info.pool_bytes);
  }

  v1::Holdings& holdings = *response->mutable_holdings();
  holdings.set_instances(report.instances);
  holdings.set_attachments(report.attachments);
  holdings.set_mapped_bytes(live.mapped_bytes);
  holdings.set_objects(report.cache.objects);
  holdings.set_pinned_objects(report.cache.pinned_objects);
  holdings.set_leases(report.leases);
  holdings.set_pending_transfers(live.pending_transfers);

  v1::Counters& counters = *response->mutable_counters();
  counters.set_lookup_tokens(live.lookup_tokens);
  counters.set_hit_tokens(live.hit_tokens);
  counters.set_loaded_bytes(live.loaded_bytes);
  counters.set_stored_bytes(live.stored_bytes);
  counters.set_failed_transfers(live.failed_transfers);
  counters.set_shed_objects(live.shed_objects);
  counters.set_evicted_objects(report.cache.evicted_objects);
  return grpc::Status::OK;
}

}  // namespace kvdepot::service
