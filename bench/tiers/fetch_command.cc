// kvdepot-bench fetch: a long hit from a lower tier, through a daemon and a client that both have
// their default timeouts.

#include <csignal>

#include "bench/commands.h"
#include "bench/figures.h"
#include "bench/median.h"
#include "bench/tiers/yardsticks.h"
#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"
#include "client/harness/prompt.h"
#include "client/harness/stopwatch.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

struct FetchArguments {
  std::string tier = "disk";
  std::string path = ".";
  uint32_t tokens = 8192;
  uint32_t chunk_tokens = 64;
  int rounds = 5;
  bool json = false;
};

class FetchTrial {
 public:
  struct Seconds {
    double lookup = 0;
    double with_load = 0;
  };

  explicit FetchTrial(const FetchArguments& arguments)
      : shape_{.block_tokens = arguments.chunk_tokens},
        keys_(harness::PromptKeys(0, std::max(arguments.tokens / shape_.block_tokens, 1U))),
        blocks_(harness::Shuffled(keys_.size(), keys_.size(), 0)) {}

  TierLoad load() const {
    return {.record_bytes = shape_.block_bytes(), .bytes = shape_.PromptBytes(keys_.size())};
  }

  // Leaves the prompt in the tier. Returns the tier's mode.
  absl::StatusOr<std::string> Fill(const std::string& tier_settings) {
    KVD_ASSIGN_OR_RETURN(daemon_, harness::PrivateDaemon::Create(fmt::format(
                                      "host_pool.size: {}\n{}", 2 * load().bytes, tier_settings)));
    KVD_ASSIGN_OR_RETURN(
        worker_, harness::PagedWorker::Create(harness::Backend::kCpu, shape_, keys_.size()));
    KVD_RETURN_IF_ERROR(EmptyThePool());
    KVD_RETURN_IF_ERROR(worker_->Fill(keys_, worker_->SlotsOf(blocks_)));
    KVD_RETURN_IF_ERROR(
        client_->Store({.keys = keys_, .addresses = {Blocks{blocks_}}}).Wait().status);
    KVD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, daemon_->GetStatus());
    daemon_->process().Signal(SIGTERM);  // A clean stop writes the pool to the tier.
    daemon_->process().Wait(absl::Minutes(1));
    return status.tiers(0).mode();
  }

  absl::Status EmptyThePool() {
    client_.reset();
    KVD_RETURN_IF_ERROR(daemon_->Start());
    ClientOptions options = worker_->Options();
    options.socket = daemon_->socket();
    KVD_ASSIGN_OR_RETURN(client_, Client::Create(options));
    KVD_RETURN_IF_ERROR(client_->WaitUntilAttached(std::chrono::minutes(1)));
    // The daemon's first copy into a worker is slow, since it faults the pages in.
    const std::vector<Key> other = harness::PromptKeys(1, 1);
    for (const int64_t& block : blocks_) {
      const Blocks place{{&block, 1}};
      if (&block == blocks_.data()) {
        KVD_RETURN_IF_ERROR(client_->Store({.keys = other, .addresses = {place}}).Wait().status);
      }
      KVD_RETURN_IF_ERROR(client_->Load({.keys = other, .addresses = {place}}).Wait().status);
    }
    return absl::OkStatus();
  }

  absl::Status Prefetch() { return CheckWhole(client_->Prefetch(keys_).get()); }

  absl::StatusOr<Seconds> TimeHit() {
    KVD_RETURN_IF_ERROR(worker_->Poison());
    const harness::Stopwatch watch;
    const Hit hit = client_->Lookup(keys_).get();
    Seconds seconds{.lookup = watch.seconds()};
    KVD_RETURN_IF_ERROR(CheckWhole(hit));
    KVD_RETURN_IF_ERROR(
        client_->Load({.keys = keys_, .addresses = {Blocks{blocks_}}, .lease = hit.lease})
            .Wait()
            .status);
    seconds.with_load = watch.seconds();
    KVD_RETURN_IF_ERROR(worker_->Verify(keys_, worker_->SlotsOf(blocks_)));
    return seconds;
  }

 private:
  absl::Status CheckWhole(const Hit& hit) const {
    if (!hit.status.ok() || hit.chunks == keys_.size()) return hit.status;
    return absl::AbortedError(fmt::format("only {} of {} chunks hit. The daemon wrote:\n{}",
                                          hit.chunks, keys_.size(), daemon_->process().errors()));
  }

  const harness::ModelShape shape_;
  const std::vector<Key> keys_;
  const std::vector<int64_t> blocks_;
  std::unique_ptr<harness::PrivateDaemon> daemon_;
  std::unique_ptr<harness::PagedWorker> worker_;
  std::unique_ptr<Client> client_;
};

absl::Status Compare(const FetchArguments& arguments, FetchTrial& trial,
                     const Yardstick& yardstick) {
  const uint64_t bytes = trial.load().bytes;
  std::map<std::string, std::vector<double>> rounds;
  for (int round = 0; round <= arguments.rounds; ++round) {
    if (round == 1) rounds.clear();  // Round 0 warms up.
    KVD_RETURN_IF_ERROR(trial.EmptyThePool());
    KVD_ASSIGN_OR_RETURN(const FetchTrial::Seconds fetched, trial.TimeHit());
    KVD_ASSIGN_OR_RETURN(const double limit, yardstick.read());
    KVD_ASSIGN_OR_RETURN(const FetchTrial::Seconds from_host, trial.TimeHit());
    KVD_RETURN_IF_ERROR(trial.EmptyThePool());
    KVD_RETURN_IF_ERROR(trial.Prefetch());
    KVD_ASSIGN_OR_RETURN(const FetchTrial::Seconds prefetched, trial.TimeHit());
    const double rate = static_cast<double>(bytes) / fetched.lookup;
    rounds["fetch_gb_per_s"].push_back(rate / 1e9);
    rounds["limit_gb_per_s"].push_back(limit / 1e9);
    rounds["ratio"].push_back(rate / limit);
    rounds["hit_from_tier_ms"].push_back(fetched.with_load * 1e3);
    rounds["hit_from_host_ms"].push_back(from_host.with_load * 1e3);
    rounds["hit_prefetched_ms"].push_back(prefetched.with_load * 1e3);
  }
  nlohmann::ordered_json figures = {
      {"tier", arguments.tier}, {"limit", yardstick.name}, {"bytes", bytes}, {"verified", true}};
  for (const auto& [name, values] : rounds) figures[name] = Median(values);
  figures["least_ratio"] = std::ranges::min(rounds["ratio"]);
  figures["greatest_ratio"] = std::ranges::max(rounds["ratio"]);
  PrintFigures(figures, arguments.json);
  return absl::OkStatus();
}

absl::Status RunFetch(const FetchArguments& arguments) {
  const ScratchFolder folder(std::filesystem::absolute(arguments.path));
  std::unique_ptr<PrivateServer> server;
  FetchTrial trial(arguments);
  if (arguments.tier == "cluster") {
    KVD_ASSIGN_OR_RETURN(server, PrivateServer::Start());
    // The tier stores a record in values of about 1 MiB, which a server moves faster than larger
    // ones.
    TierLoad values = trial.load();
    values.record_bytes = std::min(values.record_bytes, kMiB);
    KVD_ASSIGN_OR_RETURN(const Yardstick yardstick, ServerYardstick(values, *server));
    KVD_RETURN_IF_ERROR(trial.Fill("cluster.addresses: " + server->address()).status());
    return Compare(arguments, trial, yardstick);
  }
  if (arguments.tier != "disk") {
    KVD_ASSIGN_OR_RETURN(const auto store,
                         PrivateStore::Start({.kind = arguments.tier,
                                              .mebibytes = 3 * trial.load().bytes / kMiB + 64}));
    KVD_ASSIGN_OR_RETURN(const auto helper, PrivateHelper::Start(store->HelperCommand()));
    KVD_ASSIGN_OR_RETURN(const Yardstick yardstick, OwnClientYardstick(trial.load(), *store));
    KVD_RETURN_IF_ERROR(
        trial.Fill("flush_timeout: 1m\ncluster.helper: " + helper->socket()).status());
    return Compare(arguments, trial, yardstick);
  }
  const nlohmann::json disk = {{"path", folder.path() / "tier"}, {"size", 2 * trial.load().bytes}};
  KVD_ASSIGN_OR_RETURN(const std::string mode, trial.Fill("disk: " + disk.dump()));
  KVD_ASSIGN_OR_RETURN(const Yardstick yardstick, FioYardstick(trial.load(), folder.path(), mode));
  KVD_RETURN_IF_ERROR(yardstick.write().status());
  return Compare(arguments, trial, yardstick);
}

}  // namespace

Command AddFetch(CLI::App& parent) {
  const auto arguments = std::make_shared<FetchArguments>();
  CLI::App* const app = parent.add_subcommand(
      "fetch", "Time a long hit from a lower tier through a daemon, with and without a prefetch");
  app->option_defaults()->always_capture_default();
  app->add_option("--tier", arguments->tier, "Where the prompt is")
      ->check(CLI::IsMember({"disk", "cluster", "mooncake", "s3"}));
  app->add_option("--path", arguments->path, "A folder on the disk; needs three prompts' room")
      ->check(CLI::ExistingDirectory);
  app->add_option("--tokens", arguments->tokens, "Of the prompt, at 128 KiB each")
      ->check(CLI::Range(1, 1 << 20));
  app->add_option("--chunk-tokens", arguments->chunk_tokens, "In one record")
      ->check(CLI::Range(1, 1024));
  app->add_option("--rounds", arguments->rounds, "Timed rounds")->check(CLI::Range(1, 10000));
  app->add_flag("--json", arguments->json, "Print one JSON object");
  return {app, [arguments] { return RunFetch(*arguments); }};
}

}  // namespace kvdepot::bench
