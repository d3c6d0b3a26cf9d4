// kvdepot-bench overlap: a load by layer, beside a forward pass that takes as long as the load.

#include "bench/commands.h"
#include "bench/figures.h"
#include "bench/median.h"
#include "bench/transfer/testbed.h"
#include "client/harness/stopwatch.h"
#include "common/limits.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

struct OverlapOptions : TestbedOptions {
  uint32_t rounds = 7;
};

class OverlapTrial {
 public:
  OverlapTrial(const OverlapOptions& options, Testbed& bed) : options_(options), bed_(bed) {}

  absl::StatusOr<nlohmann::ordered_json> Run() {
    KVD_ASSIGN_OR_RETURN(keys_, bed_.StoreNewPrompt(options_.chunks()));
    blocks_ = bed_.Shuffled(bed_.blocks(), keys_.size());
    KVD_ASSIGN_OR_RETURN(const double load,
                         MedianOf([&] { return AwaitWhole(Load(false), bytes()); }));

    uint64_t work = 64 * kMiB;
    double compute = 0;
    for (int fit = 0; fit < 3; ++fit) {
      if (fit > 0) work = static_cast<uint64_t>(static_cast<double>(work) * load / compute);
      KVD_ASSIGN_OR_RETURN(compute, MedianOf([&] { return Forward(work, nullptr); }));
    }

    KVD_RETURN_IF_ERROR(bed_.worker().Poison());
    KVD_ASSIGN_OR_RETURN(const double together, MedianOf([&] {
                           const Operation by_layer = Load(true);
                           absl::Status status = Forward(work, &by_layer);
                           status.Update(AwaitWhole(by_layer, bytes()));
                           return status;
                         }));
    KVD_RETURN_IF_ERROR(bed_.worker().Verify(keys_, bed_.worker().SlotsOf(blocks_)));
    return nlohmann::ordered_json{{"device", bed_.device()},
                                  {"bytes", bytes()},
                                  {"page_bytes", options_.shape.page_bytes()},
                                  {"verified", true},
                                  {"load_ms", load * 1e3},
                                  {"compute_ms", compute * 1e3},
                                  {"together_ms", together * 1e3},
                                  {"ratio_to_longer", together / std::max(load, compute)}};
  }

 private:
  uint64_t bytes() const { return options_.shape.PromptBytes(keys_.size()); }

  Operation Load(bool by_layer) {
    return bed_.client().Load(
        {.keys = keys_, .addresses = {Blocks{blocks_}}, .by_layer = by_layer});
  }
  absl::Status Forward(uint64_t work, const Operation* load) {
    return bed_.machine().Forward(options_.shape.layers, work, load);
  }

  absl::StatusOr<double> MedianOf(absl::FunctionRef<absl::Status()> run) const {
    KVD_RETURN_IF_ERROR(run());  // To warm up.
    std::vector<double> seconds;
    for (uint32_t round = 0; round < options_.rounds; ++round) {
      const harness::Stopwatch watch;
      KVD_RETURN_IF_ERROR(run());
      seconds.push_back(watch.seconds());
    }
    return Median(seconds);
  }

  const OverlapOptions& options_;
  Testbed& bed_;
  std::vector<Key> keys_;
  std::vector<int64_t> blocks_;
};

}  // namespace

Command AddOverlap(CLI::App& parent) {
  const auto options = std::make_shared<OverlapOptions>();
  options->shape.block_tokens = 32;
  CLI::App* const app = parent.add_subcommand(
      "overlap", "Time a load by layer together with a forward pass of equal length");
  options->AddTo(*app);
  app->add_option("--rounds", options->rounds, "Timed rounds")->check(CLI::Range(1, 10000));
  return {app, [options]() -> absl::Status {
            KVD_ASSIGN_OR_RETURN(const auto bed, Testbed::Create(*options, 1));
            KVD_ASSIGN_OR_RETURN(const auto figures, OverlapTrial(*options, *bed).Run());
            PrintFigures(figures, options->json);
            return absl::OkStatus();
          }};
}

}  // namespace kvdepot::bench
