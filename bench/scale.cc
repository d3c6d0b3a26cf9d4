// kvdepot-bench scale: what ten times the workers, objects or keys cost the daemon.

#include "bench/commands.h"
#include "bench/figures.h"
#include "bench/median.h"
#include "client/harness/attach.h"
#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"
#include "client/harness/prompt.h"
#include "client/harness/stopwatch.h"
#include "common/sockets.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

// Each worker stores its prompts, and then loads and checks them. All stay attached until the end.
struct Workload {
  size_t workers = 1;
  size_t prompts = 1;
  size_t keys = 1;
};

struct Cost {
  double seconds = 0;  // With the workers' own work.
  double processor_seconds = 0;
  double peak_bytes = 0;  // Above what the idle daemon had.
};

absl::Status StoreAndLoad(const Workload& workload, uint64_t first_prompt, harness::PagedWorker& kv,
                          Client& client) {
  const std::vector<int64_t> blocks = harness::Shuffled(workload.keys, workload.keys, first_prompt);
  const std::vector<int64_t> slots = kv.SlotsOf(blocks);
  for (const bool stores : {true, false}) {
    for (uint64_t prompt = first_prompt; prompt < first_prompt + workload.prompts; ++prompt) {
      const std::vector<Key> keys = harness::PromptKeys(prompt, workload.keys);
      KVD_RETURN_IF_ERROR(stores ? kv.Fill(keys, slots) : kv.Poison());
      const Operation operation = stores
                                      ? client.Store({.keys = keys, .addresses = {Blocks{blocks}}})
                                      : client.Load({.keys = keys,
                                                     .addresses = {Blocks{blocks}},
                                                     .lease = client.Lookup(keys).get().lease});
      KVD_RETURN_IF_ERROR(operation.Wait().status);
      if (!stores) KVD_RETURN_IF_ERROR(kv.Verify(keys, slots));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Cost> CostOf(const Workload& workload) {
  KVD_ASSIGN_OR_RETURN(const auto daemon, harness::PrivateDaemon::Create(
                                              "host_pool: {size: 512MiB, max_objects: 2000000}"));
  KVD_RETURN_IF_ERROR(daemon->Start());
  KVD_ASSIGN_OR_RETURN(
      const auto kv,
      harness::PagedWorker::Create(harness::Backend::kCpu,
                                   {.layers = 1, .heads = 1, .head_size = 4}, workload.keys));
  const harness::Stopwatch watch;
  const harness::Process::Usage idle = daemon->process().usage();
  std::vector<std::unique_ptr<Client>> clients;
  while (clients.size() < workload.workers) {
    KVD_ASSIGN_OR_RETURN(clients.emplace_back(), harness::Attach(kv->Options(), daemon->socket()));
    KVD_RETURN_IF_ERROR(
        StoreAndLoad(workload, clients.size() * workload.prompts, *kv, *clients.back()));
  }
  clients.clear();
  const harness::Process::Usage all = daemon->process().usage();
  return Cost{watch.seconds(), all.processor_seconds - idle.processor_seconds,
              static_cast<double>(all.peak_bytes - idle.peak_bytes)};
}

absl::Status Compare(const std::string& name, Workload workload, size_t Workload::* size,
                     uint32_t rounds, nlohmann::ordered_json& figures) {
  Workload tenfold = workload;
  tenfold.*size *= 10;
  std::vector<double> times;
  std::vector<double> processor_times;
  std::vector<double> memories;
  for (uint32_t round = 0; round < rounds; ++round) {
    KVD_ASSIGN_OR_RETURN(const Cost small, CostOf(workload));
    KVD_ASSIGN_OR_RETURN(const Cost large, CostOf(tenfold));
    times.push_back(large.seconds / small.seconds);
    processor_times.push_back(large.processor_seconds / small.processor_seconds);
    memories.push_back(large.peak_bytes / small.peak_bytes);
  }
  figures[name + "_time_ratio"] = Median(times);
  figures[name + "_processor_ratio"] = Median(processor_times);
  figures[name + "_memory_ratio"] = Median(memories);
  return absl::OkStatus();
}

}  // namespace

Command AddScale(CLI::App& parent) {
  const auto rounds = std::make_shared<uint32_t>(3);
  const auto json = std::make_shared<bool>();
  CLI::App* const app = parent.add_subcommand(
      "scale", "Compare 100 workers, 100,000 objects and 6,500 keys with ten times as many");
  app->add_option("--rounds", *rounds, "Pairs of runs")
      ->check(CLI::Range(1, 100))
      ->capture_default_str();
  app->add_flag("--json", *json, "Print one JSON object");
  return {
      app, [rounds, json]() -> absl::Status {
        AllowMostDescriptors();  // Each client has several.
        nlohmann::ordered_json figures;
        KVD_RETURN_IF_ERROR(Compare("workers", {100, 4, 16}, &Workload::workers, *rounds, figures));
        KVD_RETURN_IF_ERROR(
            Compare("objects", {1, 100, 1000}, &Workload::prompts, *rounds, figures));
        KVD_RETURN_IF_ERROR(Compare("keys", {1, 4, 6500}, &Workload::keys, *rounds, figures));
        PrintFigures(figures, *json);
        return absl::OkStatus();
      }};
}

}  // namespace kvdepot::bench
