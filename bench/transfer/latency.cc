// kvdepot-bench latency: loads of one block, alone and beside the same worker's bulk loads.

#include <absl/time/clock.h>

#include <future>

#include "bench/commands.h"
#include "bench/figures.h"
#include "bench/median.h"
#include "bench/transfer/testbed.h"
#include "client/harness/noise.h"
#include "client/harness/stopwatch.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

struct LatencyOptions : TestbedOptions {
  uint32_t loads = 1000;
};

// One prompt is loaded in bulk, and the blocks of a short one by turns.
class LatencyTrial {
 public:
  LatencyTrial(const LatencyOptions& options, Testbed& bed)
      : options_(options), bed_(bed), bulk_(options.chunks()), singles_(bulk_ / 8 + 1) {}

  absl::StatusOr<nlohmann::ordered_json> Run() {
    KVD_ASSIGN_OR_RETURN(keys_, bed_.StoreNewPrompt(bulk_ + singles_));
    blocks_ = bed_.Shuffled(bed_.blocks(), keys_.size());
    KVD_RETURN_IF_ERROR(bed_.worker().Poison());
    KVD_ASSIGN_OR_RETURN(const std::vector<double> alone, TimeSingles());
    KVD_RETURN_IF_ERROR(VerifyFrom(bulk_));

    KVD_RETURN_IF_ERROR(bed_.worker().Poison());
    std::atomic<bool> stop = false;
    auto bulk = std::async(std::launch::async, [&]() -> absl::StatusOr<double> {
      const harness::Stopwatch watch;
      uint64_t bytes = 0;
      for (; bytes == 0 || !stop; bytes += bulk_ * options_.shape.block_bytes()) {
        KVD_RETURN_IF_ERROR(Load(0, bulk_));
      }
      return static_cast<double>(bytes) / watch.seconds();
    });
    const absl::StatusOr<std::vector<double>> beside = TimeSingles();
    stop = true;
    KVD_ASSIGN_OR_RETURN(const double bulk_rate, bulk.get());
    KVD_RETURN_IF_ERROR(beside.status());
    KVD_RETURN_IF_ERROR(VerifyFrom(0));
    return nlohmann::ordered_json{{"device", bed_.device()},
                                  {"block_bytes", options_.shape.block_bytes()},
                                  {"verified", true},
                                  {"median_us", Median(alone)},
                                  {"p99_us", Percentile(alone, 99)},
                                  {"median_us_beside_bulk", Median(*beside)},
                                  {"p99_us_beside_bulk", Percentile(*beside, 99)},
                                  {"bulk_gb_per_s", bulk_rate / 1e9}};
  }

 private:
  absl::Status Load(size_t first, size_t chunks) {
    return AwaitWhole(
        bed_.client().Load({.keys = std::span(keys_).subspan(first, chunks),
                            .addresses = {Blocks{std::span(blocks_).subspan(first, chunks)}}}),
        chunks * options_.shape.block_bytes());
  }

  // In microseconds. Each follows a random pause, so that threads have gone to sleep.
  absl::StatusOr<std::vector<double>> TimeSingles() {
    std::vector<double> times;
    for (size_t i = 0; i < std::max<size_t>(options_.loads, singles_); ++i) {
      absl::SleepFor(absl::Microseconds(harness::Mix(i) % 1000));
      const harness::Stopwatch watch;
      KVD_RETURN_IF_ERROR(Load(bulk_ + i % singles_, 1));
      times.push_back(watch.seconds() * 1e6);
    }
    return times;
  }

  absl::Status VerifyFrom(size_t first) {
    return bed_.worker().Verify(std::span(keys_).subspan(first),
                                bed_.worker().SlotsOf(std::span(blocks_).subspan(first)));
  }

  const LatencyOptions& options_;
  Testbed& bed_;
  const size_t bulk_;  // In chunks, as is the next.
  const size_t singles_;
  std::vector<Key> keys_;
  std::vector<int64_t> blocks_;
};

}  // namespace

Command AddLatency(CLI::App& parent) {
  const auto options = std::make_shared<LatencyOptions>();
  CLI::App* const app =
      parent.add_subcommand("latency", "Time loads of one block, alone and beside a long load");
  options->AddTo(*app);
  app->add_option("--loads", options->loads, "Timed loads of each kind")
      ->check(CLI::Range(1, 1'000'000));
  return {app, [options]() -> absl::Status {
            KVD_ASSIGN_OR_RETURN(const auto bed, Testbed::Create(*options, 2));
            KVD_ASSIGN_OR_RETURN(const auto figures, LatencyTrial(*options, *bed).Run());
            PrintFigures(figures, options->json);
            return absl::OkStatus();
          }};
}

}  // namespace kvdepot::bench
