// kvdepot-bench soak, and the command that its workers run.

#include "bench/commands.h"
#include "bench/figures.h"
#include "bench/soak/chaos.h"
#include "bench/soak/scoreboard.h"
#include "bench/soak/soak_worker.h"
#include "common/status.h"

namespace kvdepot::bench {

Command AddSoak(CLI::App& parent) {
  const auto options = std::make_shared<SoakOptions>();
  const auto json = std::make_shared<bool>();
  CLI::App* const app = parent.add_subcommand(
      "soak", "Kill, freeze, cancel and purge at random under load, and check every byte");
  app->option_defaults()->always_capture_default();
  app->add_option("--backend", options->backend, "Where the workers keep their KV")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}));
  app->add_option("--seconds", options->seconds, "How long")->check(CLI::Range(1.0, 1e7));
  app->add_option("--operations", options->operations, "Go on until there have been so many");
  app->add_option("--seed", options->seed,
                  "Decides the faults and the requests, but not the timing");
  app->add_option("--workers", options->workers, "Worker processes")
      ->check(CLI::Range(size_t{1}, Scoreboard::kMostWorkers));
  app->add_option("--cluster", options->cluster, "What the cluster tier is on")
      ->check(CLI::IsMember({"redis", "mooncake", "s3"}));
  app->add_flag("--encrypt", options->encrypt, "Encrypt the tiers' records");
  app->add_flag("--no-cluster", options->no_cluster, "For a machine with neither Valkey nor Redis");
  app->add_flag("--json", *json, "Print one JSON object");
  return {app, [options, json]() -> absl::Status {
            KVD_ASSIGN_OR_RETURN(const SoakResult result, Soak(*options));
            PrintFigures(result.figures, *json);
            return result.verdict;
          }};
}

Command AddSoakWorker(CLI::App& parent) {
  const auto options = std::make_shared<SoakWorkerOptions>();
  CLI::App* const app = parent.add_subcommand("soak-worker")->group("");
  app->add_option("backend", options->backend)->required();
  app->add_option("socket", options->socket)->required();
  app->add_option("scoreboard", options->scoreboard)->required();
  app->add_option("index", options->index)->required();
  app->add_option("seed", options->seed)->required();
  return {app, [options] { return RunSoakWorker(*options); }};
}

}  // namespace kvdepot::bench
