#include "server/service/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include "server/service/reports.h"

namespace kvdepot::service {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

class Page {
 public:
  // Starts a family, to which the samples after it belong.
  Page& Counter(const char* name, const char* help) { return Add(name, help, MetricType::Counter); }
  Page& Gauge(const char* name, const char* help) { return Add(name, help, MetricType::Gauge); }
  Page& Histogram(const char* name, const char* help) {
    return Add(name, help, MetricType::Histogram);
  }

  Page& Sample(uint64_t value, Labels labels = {}) {
    const auto number = static_cast<double>(value);
    families_.back().metric.push_back({std::move(labels), {number}, {number}});
    return *this;
  }
  Page& SampleSeconds(uint64_t milliseconds, Labels labels = {}) {
    Sample(0, std::move(labels)).families_.back().metric.back().counter.value =
        static_cast<double>(milliseconds) / 1000;
    return *this;
  }
  Page& Sample(const depot::Latency& latency, Labels labels) {
    families_.back().metric.emplace_back(latency.Collect()).label = std::move(labels);
    return *this;
  }

  std::string Render() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  Page& Add(const std::string& name, const char* help, MetricType type) {
    families_.push_back({"kvdepot_" + name, help, type});
    return *this;
  }

  std::vector<prometheus::MetricFamily> families_;
};

void AddTraffic(const v1::Counters& total, const depot::Counters& live, Page& page) {
  page.Counter("lookup_tokens_total", "Tokens that lookups asked for.")
      .Sample(total.lookup_tokens());
  page.Counter("transfer_bytes_total", "Bytes copied to and from workers.")
      .Sample(total.loaded_bytes(), {{"operation", "load"}})
      .Sample(total.stored_bytes(), {{"operation", "store"}});
  page.Histogram("operation_seconds", "How long successful calls took, from their ordering points.")
      .Sample(live.lookups, {{"operation", "lookup"}})
      .Sample(live.loads, {{"operation", "load"}})
      .Sample(live.stores, {{"operation", "store"}});
  page.Counter("failed_transfers_total", "Loads and stores that were accepted and then failed.")
      .Sample(total.failed_transfers());
  page.Counter("shed_objects_total",
               "Objects that stores dropped under overload or for lack of room.")
      .Sample(total.shed_objects());
  page.Counter("evicted_objects_total", "Objects evicted from the host pool.")
      .Sample(total.evicted_objects());
  page.Counter("declined_objects_total",
               "New objects that were worth less than all that a full pool held.")
      .Sample(total.declined_objects());
  page.Counter("dropped_retentions_total", "Retain hints that a limit has ended early.")
      .Sample(total.dropped_retentions());
  page.Counter("abandoned_fetches_total", "Fetches from the lower tiers that were given up.");
  for (const v1::AbandonedFetches& some : total.abandoned_fetches())
    page.Sample(some.fetches(), {{"reason", some.reason()}});
  page.Counter("abandoned_tokens_total", "Tokens that the lower tiers had for those fetches.");
  for (const v1::AbandonedFetches& some : total.abandoned_fetches())
    page.Sample(some.tokens(), {{"reason", some.reason()}});
}

void AddModels(const v1::GetStatusResponse& status, Page& page) {
  const v1::Counters& total = status.counters();
  page.Counter("missed_tokens_total", "Tokens that lookups did not find, by the reason.");
  for (const v1::MissedTokens& missed : total.misses())
    page.Sample(missed.tokens(), {{"reason", missed.reason()}});
  page.Counter("saved_prefill_seconds_total",
               "How long the engines would have taken to compute the hits that they loaded.")
      .SampleSeconds(total.saved_prefill_ms());

  const auto labels_of = [](const v1::ModelTotals& model, Labels more = {}) {
    more.insert(more.begin(), {{"model", model.model()}, {"tenant", model.tenant()}});
    return more;
  };
  page.Counter("model_lookup_tokens_total", "Tokens that lookups asked for, by model and tenant.");
  for (const v1::ModelTotals& model : status.models())
    page.Sample(model.lookup_tokens(), labels_of(model));
  page.Counter("model_hit_tokens_total", "Tokens that they found, also by tier.");
  for (const v1::ModelTotals& model : status.models()) {
    for (const v1::HitTokens& hit : model.hits())
      page.Sample(hit.tokens(), labels_of(model, {{"tier", hit.tier()}}));
  }
  page.Counter("model_missed_tokens_total", "Tokens that they did not find, also by the reason.");
  for (const v1::ModelTotals& model : status.models()) {
    for (const v1::MissedTokens& missed : model.misses())
      page.Sample(missed.tokens(), labels_of(model, {{"reason", missed.reason()}}));
  }
  page.Counter("model_saved_prefill_seconds_total", "The prefill time saved, by model and tenant.");
  for (const v1::ModelTotals& model : status.models())
    page.SampleSeconds(model.saved_prefill_ms(), labels_of(model));
}

void AddHoldings(const v1::GetStatusResponse& status, Page& page) {
  const v1::HostPoolStatus& pool = status.host_pool();
  const v1::Holdings& now = status.holdings();
  page.Gauge("host_pool_ready_bytes", "The part of the host pool that can be used so far.")
      .Sample(pool.ready_bytes());
  const auto sample_gpus = [&](uint64_t (v1::GpuStatus::*field)() const) {
    for (const v1::GpuStatus& gpu : status.gpus())
      page.Sample((gpu.*field)(), {{"gpu", gpu.uuid()}});
  };
  page.Gauge("gpu_staging_bytes", "The daemon's staging memory on a GPU in use.");
  sample_gpus(&v1::GpuStatus::staging_bytes);
  page.Gauge("gpu_cache_used_bytes", "The part of a GPU's cache that holds objects.");
  sample_gpus(&v1::GpuStatus::cache_used_bytes);
  page.Counter("gpu_cache_read_bytes_total", "What loads have taken from a GPU's cache.");
  sample_gpus(&v1::GpuStatus::cache_read_bytes);
  page.Gauge("objects", "Objects in the host pool.").Sample(now.objects());
  page.Gauge("leases", "Unexpired leases.").Sample(now.leases());
  page.Gauge("retentions", "Retain hints that are in force.").Sample(now.retentions());
  page.Gauge("retained_bytes", "The cached objects that they cover.").Sample(now.retained_bytes());
  page.Gauge("pending_transfers", "Loads and stores that have not ended.")
      .Sample(now.pending_transfers());
  page.Gauge("workers", "Attached ranks and schedulers.").Sample(now.workers());
  page.Gauge("mapped_bytes", "Workers' memory that is mapped.").Sample(now.mapped_bytes());
}

void AddTiers(const v1::GetStatusResponse& status, Page& page) {
  using Tier = v1::TierStatus;
  const auto add_each = [&](uint64_t (Tier::*field)() const, const Labels& more = {}) {
    for (const Tier& tier : status.tiers()) {
      Labels labels = more;
      labels.push_back({"tier", tier.name()});
      page.Sample((tier.*field)(), std::move(labels));
    }
  };
  const Labels host = {{"tier", "host"}};
  uint64_t host_hits = status.counters().hit_tokens();
  for (const Tier& tier : status.tiers()) host_hits -= tier.hit_tokens();
  page.Counter("hit_tokens_total", "Tokens that lookups found, by the tier that had them.")
      .Sample(host_hits, host);
  add_each(&Tier::hit_tokens);
  page.Gauge("tier_capacity_bytes", "The size of a tier; 0 for a cluster.")
      .Sample(status.host_pool().capacity_bytes(), host);
  add_each(&Tier::capacity_bytes);
  page.Gauge("tier_used_bytes", "The part of a tier that is taken.")
      .Sample(status.host_pool().used_bytes(), host);
  add_each(&Tier::used_bytes);
  page.Counter("tier_bytes_total", "Bytes read from and written to a lower tier.");
  add_each(&Tier::read_bytes, {{"operation", "read"}});
  add_each(&Tier::written_bytes, {{"operation", "write"}});
  page.Gauge("tier_read_bytes_per_second", "How fast a lower tier was last measured to be read.");
  add_each(&Tier::read_bytes_per_second);
  page.Counter("tier_dropped_objects_total", "Objects that were not written to a lower tier.");
  add_each(&Tier::dropped_objects);
  page.Counter("tier_offered_objects_total", "Objects that were offered to a lower tier.");
  add_each(&Tier::offered_objects);
  page.Gauge("tier_queued_objects", "Offered objects that wait for their write.");
  add_each(&Tier::queued_objects);
  page.Counter("tier_write_outcomes_total",
               "Offered objects that were written, were present, or were dropped for a reason.");
  add_each(&Tier::written_objects, {{"outcome", "written"}});
  add_each(&Tier::present_objects, {{"outcome", "present"}});
  for (const Tier& tier : status.tiers()) {
    for (const v1::DroppedObjects& dropped : tier.dropped())
      page.Sample(dropped.objects(), {{"outcome", dropped.reason()}, {"tier", tier.name()}});
  }
  page.Counter("tier_failures_total", "Damaged records, and faults of a disk or server.");
  add_each(&Tier::failures);
  page.Gauge("tier_up", "1 if a lower tier answered when it was last tried.");
  for (const Tier& tier : status.tiers())
    page.Sample(tier.reachable() ? 1 : 0, {{"tier", tier.name()}});
}

// Only for the tenants that an operator has named.
void AddTenants(const v1::GetStatusResponse& status, const config::Settings& settings, Page& page) {
  page.Gauge("tenant_used_bytes", "The bytes of a tenant's objects in the host pool.");
  for (const v1::TenantStatus& tenant : status.tenants()) {
    if (!tenant.has_quota_bytes() && !settings.tenants.contains(tenant.name())) continue;
    page.Sample(tenant.used_bytes(), {{"tenant", tenant.name()}});
  }
  page.Gauge("tenant_quota_bytes", "A tenant's quota.");
  for (const v1::TenantStatus& tenant : status.tenants()) {
    if (tenant.has_quota_bytes()) page.Sample(tenant.quota_bytes(), {{"tenant", tenant.name()}});
  }
  page.Gauge("tenant_disk_used_bytes", "The bytes of a tenant's objects on the disk tier.");
  for (const v1::TenantStatus& tenant : status.tenants()) {
    if (!tenant.has_disk_quota_bytes() && !settings.tenants.contains(tenant.name())) continue;
    page.Sample(tenant.disk_used_bytes(), {{"tenant", tenant.name()}});
  }
  page.Gauge("tenant_disk_quota_bytes", "A tenant's quota on the disk tier.");
  for (const v1::TenantStatus& tenant : status.tenants()) {
    if (tenant.has_disk_quota_bytes())
      page.Sample(tenant.disk_quota_bytes(), {{"tenant", tenant.name()}});
  }
}

}  // namespace

std::string RenderMetrics(const Daemon& daemon) {
  const v1::GetStatusResponse status = ReportStatus(daemon);
  Page page;
  page.Gauge("build_info", "Always 1.").Sample(1, {{"version", status.version()}});
  page.Gauge("uptime_seconds", "Time since the daemon started.").Sample(status.uptime_seconds());
  page.Gauge("ready", "1 unless the daemon is starting or drained.")
      .Sample(daemon.IsReady() ? 1 : 0);
  page.Gauge("warnings", "Warnings that `kvdepot status` shows.").Sample(status.warnings_size());
  AddTraffic(status.counters(), daemon.depot.counters(), page);
  AddModels(status, page);
  AddHoldings(status, page);
  AddTiers(status, page);
  AddTenants(status, *daemon.settings(), page);
  return page.Render();
}

}  // namespace kvdepot::service
