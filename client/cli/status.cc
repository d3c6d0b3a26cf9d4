// kvdepot status, health and version: what the daemon holds, and what it has done.

#include "common/status.h"

#include <absl/time/clock.h>

#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

using client::Admin;

void PrintRow(std::string_view label, const std::string& text) {
  fmt::print("{:<11}{}\n", label, text);
}

std::string Fill(uint64_t used, uint64_t capacity) {
  return fmt::format("{} of {} used ({})", FormatBytes(used), FormatBytes(capacity),
                     Percent(used, capacity));
}

void PrintTier(const v1::TierStatus& tier) {
  const std::string fill =
      tier.capacity_bytes() == 0 ? "" : Fill(tier.used_bytes(), tier.capacity_bytes()) + ", ";
  const uint64_t rate = tier.read_bytes_per_second();
  PrintRow(tier.name(), fmt::format("{}{}{}{}", tier.reachable() ? "" : "DOWN, ", fill, tier.mode(),
                                    rate == 0 ? "" : ", read at " + FormatBytes(rate) + "/s"));
  PrintRow("",
           fmt::format("{} hit, {} read, {} written, {} dropped, {}",
                       Counted(tier.hit_tokens(), "token"), FormatBytes(tier.read_bytes()),
                       FormatBytes(tier.written_bytes()), Counted(tier.dropped_objects(), "object"),
                       Counted(tier.failures(), "failure")));
  std::string reasons;
  for (const v1::DroppedObjects& dropped : tier.dropped()) {
    if (dropped.objects() == 0) continue;
    reasons += fmt::format("{} {} {}", reasons.empty() ? ":" : ",", Number(dropped.objects()),
                           dropped.reason());
  }
  PrintRow("", fmt::format("{} offered: {} written, {} present, {} queued, {} dropped{}",
                           Counted(tier.offered_objects(), "object"),
                           Number(tier.written_objects()), Number(tier.present_objects()),
                           Number(tier.queued_objects()), Number(tier.dropped_objects()), reasons));
  if (!tier.last_error().empty()) PrintRow("", "last error: " + tier.last_error());
}

void PrintPools(const v1::GetStatusResponse& status) {
  const v1::HostPoolStatus& pool = status.host_pool();
  PrintRow("host pool",
           fmt::format("{}, {} page-locked", Fill(pool.used_bytes(), pool.capacity_bytes()),
                       FormatBytes(pool.page_locked_bytes())));
  if (pool.ready_bytes() < pool.capacity_bytes()) {
    PrintRow("", fmt::format("{} ready ({}), {}", FormatBytes(pool.ready_bytes()),
                             Percent(pool.ready_bytes(), pool.capacity_bytes()),
                             pool.error().empty() ? "still growing" : pool.error()));
  } else if (!pool.error().empty()) {
    PrintRow("", pool.error());
  }
  for (const v1::TierStatus& tier : status.tiers()) PrintTier(tier);
  if (status.gpus().empty()) PrintRow("GPUs", "none in use");
  for (const v1::GpuStatus& gpu : status.gpus()) {
    PrintRow("GPU", fmt::format("{} ({}), pool of {}", gpu.name(), gpu.uuid(),
                                FormatBytes(gpu.staging_bytes())));
    if (gpu.cache_bytes() == 0) continue;
    PrintRow("GPU cache",
             fmt::format("{} of {} used; {} loaded from it", FormatBytes(gpu.cache_used_bytes()),
                         FormatBytes(gpu.cache_bytes()), FormatBytes(gpu.cache_read_bytes())));
  }
  for (const v1::TenantStatus& tenant : status.tenants()) {
    const std::string name = Printable(tenant.name());
    if (tenant.has_quota_bytes())
      PrintRow("quota", name + ": " + Fill(tenant.used_bytes(), tenant.quota_bytes()));
    if (tenant.has_disk_quota_bytes())
      PrintRow("disk quota",
               name + ": " + Fill(tenant.disk_used_bytes(), tenant.disk_quota_bytes()));
  }
}

void PrintMissesAndSavings(const v1::Counters& total) {
  std::vector<v1::MissedTokens> misses(total.misses().begin(), total.misses().end());
  std::erase_if(misses, [](const v1::MissedTokens& missed) { return missed.tokens() == 0; });
  std::ranges::stable_sort(misses, std::greater(), &v1::MissedTokens::tokens);
  for (const char* label = "misses"; const v1::MissedTokens& missed : misses) {
    PrintRow(std::exchange(label, ""),
             fmt::format("{} {} ({})", Counted(missed.tokens(), "token"), missed.reason(),
                         Percent(missed.tokens(), total.lookup_tokens())));
  }
  if (const uint64_t saved = total.saved_prefill_ms(); saved > 0) {
    PrintRow("saved", (saved < 10'000 ? Number(saved) + " ms" : Age(saved / 1000)) + " of prefill");
  }
}

// Only what has happened, since most daemons see neither.
void PrintHintsAndFetches(const v1::Holdings& now, const v1::Counters& total) {
  if (now.retentions() + total.dropped_retentions() > 0) {
    PrintRow("retained",
             fmt::format("{} for {}; {} ended early at a limit", FormatBytes(now.retained_bytes()),
                         Counted(now.retentions(), "hint"), Number(total.dropped_retentions())));
  }
  for (const v1::AbandonedFetches& some : total.abandoned_fetches()) {
    if (some.fetches() == 0) continue;
    PrintRow("fetches",
             fmt::format("{} given up as {}, which left {} in the lower tiers",
                         Number(some.fetches()), some.reason(), Counted(some.tokens(), "token")));
  }
}

absl::Status ShowStatus(const Admin& admin, bool json) {
  KVD_ASSIGN_OR_RETURN(const auto status, admin.Call(&Admin::Stub::GetStatus));
  if (json) {
    PrintJson(ToJson(status));
    return absl::OkStatus();
  }
  const v1::Holdings& now = status.holdings();
  const v1::Counters& total = status.counters();
  PrintRow("daemon", fmt::format("kvdepotd {} at {}, {}, up {}", status.version(), admin.Where(),
                                 status.state(), Age(status.uptime_seconds())));
  if (!status.admin_address().empty()) PrintRow("admin", status.admin_address());
  if (!status.metrics_address().empty()) PrintRow("metrics", status.metrics_address());
  PrintPools(status);
  PrintRow("workers",
           fmt::format("{} attached in {}, {} mapped", now.workers(),
                       Counted(now.instances(), "instance"), FormatBytes(now.mapped_bytes())));
  PrintRow("objects", fmt::format("{} cached, {} in use, {} evicted, {} shed, {} declined",
                                  Number(now.objects()), Number(now.in_use_objects()),
                                  Number(total.evicted_objects()), Number(total.shed_objects()),
                                  Number(total.declined_objects())));
  PrintRow("lookups", fmt::format("{} of {} tokens hit ({}), {} held", Number(total.hit_tokens()),
                                  Number(total.lookup_tokens()),
                                  Percent(total.hit_tokens(), total.lookup_tokens()),
                                  Counted(now.leases(), "lease")));
  PrintMissesAndSavings(total);
  PrintHintsAndFetches(now, total);
  PrintRow("transfers",
           fmt::format("{} loaded, {} stored, {} pending, {} failed",
                       FormatBytes(total.loaded_bytes()), FormatBytes(total.stored_bytes()),
                       now.pending_transfers(), Number(total.failed_transfers())));
  for (const std::string& warning : status.warnings()) PrintRow("warning", warning);
  return absl::OkStatus();
}

struct HealthArguments {
  bool live = false;
  absl::Duration wait;
};

absl::Status CheckHealth(const HealthArguments& arguments, const Admin& admin, bool json) {
  const absl::Time deadline = absl::Now() + arguments.wait;
  absl::StatusOr<v1::GetStatusResponse> status = admin.Call(&Admin::Stub::GetStatus);
  const auto healthy = [&] {
    return status.ok() && (arguments.live || status->state() == "ready");
  };
  while (!healthy() && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(50));
    status = admin.Reconnected().Call(&Admin::Stub::GetStatus);
  }
  KVD_RETURN_IF_ERROR(status.status());
  PrintResult(json, {{"state", status->state()}}, status->state());
  if (healthy()) return absl::OkStatus();
  return absl::FailedPreconditionError(status->state() == "draining"
                                           ? "the daemon is drained; `kvdepot resume` ends that"
                                           : "the daemon is not ready yet");
}

absl::Status ShowVersion(const Admin& admin, bool json) {
  const auto status = admin.Call(&Admin::Stub::GetStatus);
  PrintResult(json,
              {{"version", KVDEPOT_VERSION},
               {"daemon_version", status.ok() ? Json(status->version()) : Json()}},
              fmt::format("kvdepot  {}\nkvdepotd {}", KVDEPOT_VERSION,
                          status.ok() ? status->version() : "not reached at " + admin.Where()));
  return absl::OkStatus();
}

}  // namespace

void AddStatus(Menu& menu) {
  menu.AddAdmin(
      {"status", "Show what the daemon holds and what it has done", {"status", "status --json"}},
      ShowStatus);
  const auto arguments = std::make_shared<HealthArguments>();
  CLI::App& health = menu.AddAdmin(
      {"health",
       "Exit with 0 if the daemon is ready, for probes and scripts",
       {"health --live", "health --wait 1m"}},
      [arguments](const Admin& admin, bool json) { return CheckHealth(*arguments, admin, json); });
  health.add_flag("--live", arguments->live,
                  "Succeed if the daemon answers, even if it is not ready");
  AddDuration(health, "--wait", arguments->wait, "Keep trying for this long");
  menu.AddAdmin({"version", "Show this command's version, and the daemon's", {"version"}},
                ShowVersion);
}

}  // namespace kvdepot::cli
