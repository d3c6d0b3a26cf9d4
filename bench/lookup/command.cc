// kvdepot-bench lookup: long lookups in a large index, beside calls that do nothing; and how
// long an operator's work on that index holds up another engine's lookups.

#include <absl/time/clock.h>

#include "bench/commands.h"
#include "bench/figures.h"
#include "bench/lookup/busy_engine.h"
#include "bench/median.h"
#include "client/cpp/admin.h"
#include "client/cpp/channel.h"
#include "client/harness/attach.h"
#include "client/harness/noise.h"
#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"
#include "client/harness/stopwatch.h"
#include "common/limits.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "proto/rpc.h"

namespace kvdepot::bench {
namespace {

struct LookupOptions {
  uint64_t objects = 5'000'000;
  uint32_t keys = 2048;
  uint32_t rounds = 10;
  bool json = false;
};

constexpr size_t kCallsInRound = 100;

class LookupTrial {
 public:
  explicit LookupTrial(const LookupOptions& options)
      : options_(options), prompts_((options.objects - 1) / options.keys + 1) {}

  absl::StatusOr<nlohmann::ordered_json> Run() {
    const uint64_t objects = prompts_ * options_.keys;
    KVD_ASSIGN_OR_RETURN(
        daemon_, harness::PrivateDaemon::Create(fmt::format(
                     "host_pool: {{size: {}, max_objects: {}}}\ntenants: {{default: {{}}, busy: "
                     "{{quota: 16MiB}}}}",
                     PoolBytes(), objects + 100'000)));
    KVD_RETURN_IF_ERROR(daemon_->Start());
    KVD_ASSIGN_OR_RETURN(
        worker_, harness::PagedWorker::Create(harness::Backend::kCpu, kTinyModel, options_.keys));
    KVD_ASSIGN_OR_RETURN(client_, harness::Attach(worker_->Options(), daemon_->socket()));
    health_ = grpc::health::v1::Health::NewStub(client::OpenChannel(daemon_->socket()));

    const double empty_bytes = ResidentBytes();
    KVD_RETURN_IF_ERROR(Fill());
    for (uint32_t round = 0; round < options_.rounds; ++round) {
      KVD_RETURN_IF_ERROR(TimeEmptyCalls());
      KVD_RETURN_IF_ERROR(TimeLookups());
    }
    nlohmann::ordered_json figures = {
        {"objects", objects},
        {"keys", options_.keys},
        {"lookup_us", Median(lookups_)},
        {"lookup_p99_us", Percentile(lookups_, 99)},
        {"empty_call_us", Median(empty_calls_)},
        {"empty_lookup_us", Median(empty_lookups_)},
        {"ratio_to_empty_call", Median(lookups_) / Median(empty_calls_)},
        {"index_bytes_per_object", (ResidentBytes() - empty_bytes) / static_cast<double>(objects)}};
    KVD_RETURN_IF_ERROR(TimeBesideOperator(figures));
    return figures;
  }

 private:
  // A pin may take nine tenths of the pool, and the busy engine needs room too.
  uint64_t PoolBytes() const {
    return prompts_ * options_.keys * kTinyModel.block_bytes() * 9 / 8 + 32 * kMiB;
  }

  std::vector<Key> KeysOf(uint64_t prompt) const {
    std::vector<Key> keys(options_.keys);
    harness::FillWithNoise(std::as_writable_bytes(std::span(keys)), prompt);
    return keys;
  }

  // The pool has been touched from the start, so all growth is the index's.
  double ResidentBytes() const {
    return static_cast<double>(daemon_->process().usage().private_bytes);
  }

  absl::Status Fill() {
    const std::vector<int64_t> blocks = harness::Shuffled(options_.keys, options_.keys, 0);
    for (uint64_t prompt = 0; prompt < prompts_; ++prompt) {
      KVD_RETURN_IF_ERROR(
          client_->Store({.keys = KeysOf(prompt), .addresses = {Blocks{blocks}}}).Wait().status);
    }
    return absl::OkStatus();
  }

  absl::Status TimeEmptyCalls() {
    for (size_t i = 0; i < kCallsInRound; ++i) {
      grpc::health::v1::HealthCheckResponse response;
      const harness::Stopwatch watch;
      grpc::ClientContext context;
      KVD_RETURN_IF_ERROR(rpc::FromGrpc(health_->Check(&context, {}, &response)));
      empty_calls_.push_back(watch.seconds() * 1e6);
    }
    for (size_t i = 0; i < kCallsInRound; ++i) {
      const harness::Stopwatch watch;
      KVD_RETURN_IF_ERROR(client_->Lookup({}).get().status);
      empty_lookups_.push_back(watch.seconds() * 1e6);
    }
    return absl::OkStatus();
  }

  // Of random prompts, which the daemon's processor has not seen for long.
  absl::Status TimeLookups() {
    std::vector<uint64_t> leases;
    for (size_t i = 0; i < kCallsInRound; ++i) {
      const std::vector<Key> keys = KeysOf(harness::Mix(lookups_.size()) % prompts_);
      const harness::Stopwatch watch;
      const Hit hit = client_->Lookup(keys).get();
      lookups_.push_back(watch.seconds() * 1e6);
      KVD_RETURN_IF_ERROR(hit.status);
      if (hit.chunks != keys.size()) {
        return absl::DataLossError(fmt::format("{} of {} keys hit", hit.chunks, keys.size()));
      }
      leases.push_back(hit.lease);
    }
    for (const uint64_t lease : leases) client_->Release(lease);
    return client_->Lookup({}).get().status;  // Or the releases would slow the empty calls down.
  }

  // Each acts on all of the large index, and the last fills it again.
  std::vector<std::pair<const char*, std::function<absl::Status()>>> OperatorsWork() {
    using Stub = client::Admin::Stub;
    return {{"pin", [this] { return Sweep(&Stub::Pin); }},
            {"unpin", [this] { return Sweep(&Stub::Unpin); }},
            {"flush", [this] { return Admin().Stream(&Stub::Flush, {}, KeepReading); }},
            {"events", [this] { return ListCached(); }},
            {"shrink", [this] { return Resize(PoolBytes() * 2 / 3); }},
            {"enlarge", [this] { return Resize(PoolBytes()); }},
            {"purge", [this] { return Sweep(&Stub::Purge); }},
            {"growth", [this] { return Fill(); }}};
  }

  // The time without that work is as long as all of it took, so the two maxima are comparable.
  absl::Status TimeBesideOperator(nlohmann::ordered_json& figures) {
    KVD_ASSIGN_OR_RETURN(const auto engine, BusyEngine::Start(daemon_->socket()));
    const harness::Stopwatch watch;
    double worst = 0;
    for (const auto& [name, work] : OperatorsWork()) {
      KVD_RETURN_IF_ERROR(work());
      KVD_ASSIGN_OR_RETURN(const double slowest, engine->TakeSlowestLookup());
      figures["slowest_lookup_ms"][name] = 1e3 * slowest;
      worst = std::max(worst, slowest);
    }
    absl::SleepFor(absl::Seconds(watch.seconds()));
    KVD_ASSIGN_OR_RETURN(const double usual, engine->TakeSlowestLookup());
    figures["slowest_lookup_ms"]["none"] = 1e3 * usual;
    figures["worst_ratio_during_admin"] = worst / usual;
    return absl::OkStatus();
  }

  client::Admin Admin() const { return client::Admin({.socket = daemon_->socket()}); }
  static bool KeepReading(const v1::Progress& /*progress*/) { return true; }

  template <typename Request>
  absl::Status Sweep(client::Admin::Streaming<Request, v1::Progress> method) const {
    Request request;
    request.mutable_selection()->set_tenant("default");
    return Admin().Stream(method, request, KeepReading);
  }

  absl::Status Resize(uint64_t bytes) const {
    v1::ResizeRequest request;
    request.set_size(std::to_string(bytes));
    return Admin().Stream(&client::Admin::Stub::Resize, request, KeepReading);
  }

  absl::Status ListCached() const {
    v1::WatchEventsRequest request;
    request.set_include_cached(true);
    auto left = static_cast<int64_t>(prompts_ * options_.keys);
    return Admin().Stream(
        &client::Admin::Stub::WatchEvents, request,
        [&](const v1::WatchEventsResponse& batch) { return (left -= batch.events_size()) > 0; });
  }

  const LookupOptions options_;
  const uint64_t prompts_;
  std::unique_ptr<harness::PrivateDaemon> daemon_;
  std::unique_ptr<harness::PagedWorker> worker_;
  std::unique_ptr<Client> client_;
  std::unique_ptr<grpc::health::v1::Health::Stub> health_;
  std::vector<double> lookups_;  // In microseconds, as are the next.
  std::vector<double> empty_calls_;
  std::vector<double> empty_lookups_;
};

}  // namespace

Command AddLookup(CLI::App& parent) {
  const auto options = std::make_shared<LookupOptions>();
  CLI::App* const app = parent.add_subcommand(
      "lookup", "Time lookups that all hit in a large index, and beside an operator's work");
  app->option_defaults()->always_capture_default();
  app->add_option("--objects", options->objects, "Objects in the index")
      ->check(CLI::Range(1, 1'000'000'000));
  app->add_option("--keys", options->keys, "Keys in a lookup")
      ->check(CLI::Range(size_t{1}, limits::kKeys));
  app->add_option("--rounds", options->rounds, "Rounds of 100 calls of each kind")
      ->check(CLI::Range(1, 10000));
  app->add_flag("--json", options->json, "Print one JSON object");
  return {app, [options]() -> absl::Status {
            KVD_ASSIGN_OR_RETURN(const auto figures, LookupTrial(*options).Run());
            PrintFigures(figures, options->json);
            return absl::OkStatus();
          }};
}

}  // namespace kvdepot::bench
