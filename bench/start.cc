// kvdepot-bench start: how soon a daemon with a large pool serves, and how soon all of it is ready.

#include "bench/commands.h"
#include "bench/figures.h"
#include "client/harness/private_daemon.h"
#include "client/harness/stopwatch.h"
#include "client/harness/worker_memory.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::bench {
namespace {

absl::StatusOr<nlohmann::ordered_json> TimeStart(const std::string& size) {
  KVD_ASSIGN_OR_RETURN(const uint64_t bytes, ParseBytes(size));
  const absl::StatusOr<std::string> gpu = harness::FindGpu();
  KVD_ASSIGN_OR_RETURN(const auto daemon, harness::PrivateDaemon::Create(fmt::format(
                                              "{{host_pool.size: {}, gpu_pool.reserve: [{}]}}",
                                              bytes, gpu.ok() ? "all" : "")));
  const harness::Stopwatch watch;
  KVD_RETURN_IF_ERROR(daemon->Launch());
  nlohmann::ordered_json figures = {{"device", gpu.value_or("no GPU")}, {"pool_bytes", bytes}};
  while (!daemon->process().Wait(absl::Milliseconds(5))) {
    const absl::StatusOr<v1::GetStatusResponse> status = daemon->GetStatus();
    if (!status.ok() || status->state() != "ready") continue;
    if (!figures.contains("serving_s")) figures["serving_s"] = watch.seconds();
    const v1::HostPoolStatus& pool = status->host_pool();
    if (!pool.error().empty()) break;
    if ((gpu.ok() ? pool.page_locked_bytes() : pool.ready_bytes()) == pool.capacity_bytes()) {
      figures[gpu.ok() ? "pinned_s" : "touched_s"] = watch.seconds();
      return figures;
    }
  }
  return absl::AbortedError("the pool did not become ready. The daemon wrote:\n" +
                            daemon->process().errors());
}

}  // namespace

Command AddStart(CLI::App& parent) {
  const auto size = std::make_shared<std::string>("64GiB");
  CLI::App* const app = parent.add_subcommand(
      "start", "Time a daemon's start until it serves, and until its pool is pinned");
  app->add_option("--pool", *size, "The host pool's size")->capture_default_str();
  const auto json = std::make_shared<bool>();
  app->add_flag("--json", *json, "Print one JSON object");
  return {app, [size, json]() -> absl::Status {
            KVD_ASSIGN_OR_RETURN(const auto figures, TimeStart(*size));
            PrintFigures(figures, *json);
            return absl::OkStatus();
          }};
}

}  // namespace kvdepot::bench
