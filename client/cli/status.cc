// kvdepot status: what the daemon holds, and what it has done.

#include "common/status.h"

#include <absl/time/time.h>

#include "client/cli/commands.h"
#include "client/cli/json.h"
#include "client/cpp/admin.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

void PrintRow(std::string_view label, const std::string& text) {
  fmt::print("{:<11}{}\n", label, text);
}

std::string Percent(uint64_t part, uint64_t whole) {
  return fmt::format(
      "{:.1f}%", whole == 0 ? 0 : 100.0 * static_cast<double>(part) / static_cast<double>(whole));
}

void PrintPools(const v1::GetStatusResponse& status) {
  const v1::HostPoolStatus& pool = status.host_pool();
  PrintRow("host pool", fmt::format("{} of {} used ({}), {} pinned", FormatBytes(pool.used_bytes()),
                                    FormatBytes(pool.capacity_bytes()),
                                    Percent(pool.used_bytes(), pool.capacity_bytes()),
                                    FormatBytes(pool.pinned_bytes())));
  if (pool.ready_bytes() < pool.capacity_bytes()) {
    PrintRow("", fmt::format("{} ready ({}), {}", FormatBytes(pool.ready_bytes()),
                             Percent(pool.ready_bytes(), pool.capacity_bytes()),
                             pool.error().empty() ? "still growing" : pool.error()));
  }
  if (status.gpus().empty()) PrintRow("GPUs", "none in use");
  for (const v1::GpuStatus& gpu : status.gpus()) {
    PrintRow("GPU", fmt::format("{} ({}), pool of {}", gpu.name(), gpu.uuid(),
                                FormatBytes(gpu.pool_bytes())));
  }
}

void Print(const v1::GetStatusResponse& status, const std::string& socket) {
  const v1::Holdings& now = status.holdings();
  const v1::Counters& total = status.counters();
  PrintRow("daemon", fmt::format("kvdepotd {} at {}, up {}", status.version(), Quote(socket),
                                 absl::FormatDuration(absl::Seconds(status.uptime_seconds()))));
  PrintPools(status);
  PrintRow("workers", fmt::format("{} attached in {} instances, {} mapped", now.attachments(),
                                  now.instances(), FormatBytes(now.mapped_bytes())));
  PrintRow("objects",
           fmt::format("{} cached, {} pinned, {} evicted, {} shed", now.objects(),
                       now.pinned_objects(), total.evicted_objects(), total.shed_objects()));
  PrintRow("lookups",
           fmt::format("{} of {} tokens hit ({}), {} leases held", total.hit_tokens(),
                       total.lookup_tokens(), Percent(total.hit_tokens(), total.lookup_tokens()),
                       now.leases()));
  PrintRow("transfers",
           fmt::format("{} loaded, {} stored, {} pending, {} failed",
                       FormatBytes(total.loaded_bytes()), FormatBytes(total.stored_bytes()),
                       now.pending_transfers(), total.failed_transfers()));
}

}  // namespace

Command AddStatus(CLI::App& parent, const Common& common) {
  return {parent.add_subcommand("status", "Show what the daemon holds and what it has done"),
          [&common]() -> absl::Status {
            KVD_ASSIGN_OR_RETURN(const auto status, client::GetStatus(common.socket));
            if (common.json) {
              fmt::print("{}\n", ToJson(status).dump(2));
            } else {
              Print(status, common.socket);
            }
            return absl::OkStatus();
          }};
}

}  // namespace kvdepot::cli
