// kvdepot-bench transfer: its arguments and its report.

#include <nlohmann/json.hpp>

#include "bench/commands.h"
#include "bench/transfer/trial.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::bench {
namespace {

double Rate(uint64_t bytes, double seconds) { return static_cast<double>(bytes) / seconds / 1e9; }

auto Directions(const TransferResult& result) {
  return std::array{std::pair(std::string("load"), result.load),
                    std::pair(std::string("store"), result.store)};
}

void PrintJson(const TransferOptions& options, const Testbed& bed,
               const absl::StatusOr<TransferResult>& result) {
  nlohmann::ordered_json report = {{"backend", NameOf(bed.backend())},
                                   {"device", bed.device()},
                                   {"page_bytes", options.shape.page_bytes()},
                                   {"by_head", options.shape.by_head},
                                   {"addresses", options.addresses},
                                   {"path", options.path},
                                   {"codec", options.codec},
                                   {"gpu_cache", options.gpu_cache},
                                   {"surviving", options.surviving},
                                   {"busy", options.busy},
                                   {"rounds", options.rounds},
                                   {"verified", result.ok()}};
  if (result.ok()) {
    report["bytes"] = result->bytes;
    report["capacity_ratio"] = result->capacity_ratio;
    for (const auto& [name, speed] : Directions(*result)) {
      report[name + "_gb_per_s"] = Rate(result->bytes, speed.steady.seconds);
      report[name + "_limit_gb_per_s"] = Rate(result->bytes, speed.steady.limit_seconds);
      report[name + "_ratio"] = speed.steady.ratio();
      report[name + "_ratio_after_idle"] = speed.after_idle.ratio();
      if (options.busy) report[name + "_worker_keeps"] = speed.worker_keeps;
    }
  }
  fmt::print("{}\n", report.dump(2));
}

void PrintTable(const TransferOptions& options, const Testbed& bed, const TransferResult& result) {
  fmt::print("{} in {} pages on {}; median of {} rounds, every byte verified\n",
             FormatBytes(result.bytes), FormatBytes(options.shape.page_bytes()), bed.device(),
             options.rounds);
  fmt::print("{:<6}{:>9}{:>8}{:>12}{:>7}{:>12}{}\n", "", "ms", "GB/s", "limit GB/s", "ratio",
             "after idle", options.busy ? "  worker keeps" : "");
  for (const auto& [name, speed] : Directions(result)) {
    fmt::print("{:<6}{:>9.3f}{:>8.1f}{:>12.1f}{:>7.3f}{:>12.3f}{}\n", name,
               speed.steady.seconds * 1e3, Rate(result.bytes, speed.steady.seconds),
               Rate(result.bytes, speed.steady.limit_seconds), speed.steady.ratio(),
               speed.after_idle.ratio(),
               options.busy ? fmt::format("{:>13.0f}%", speed.worker_keeps * 100) : "");
  }
  if (options.codec != "none")
    fmt::print("the pool holds {:.3f} times as much\n", result.capacity_ratio);
}

absl::Status RunTransfers(const TransferOptions& options) {
  if (options.shape.window_tokens > 0 &&
      (options.addresses != "blocks" || options.shape.layers < 2)) {
    return InvalidArgument("--window needs --addresses blocks, and at least two layers");
  }
  KVD_ASSIGN_OR_RETURN(const auto bed, Testbed::Create(options, options.prompts()));
  const absl::StatusOr<TransferResult> result = MeasureTransfers(options, *bed);
  if (options.json) {
    PrintJson(options, *bed, result);
  } else if (result.ok()) {
    PrintTable(options, *bed, *result);
  }
  return result.status();
}

}  // namespace

Command AddTransfer(CLI::App& parent) {
  const auto options = std::make_shared<TransferOptions>();
  CLI::App* const app = parent.add_subcommand(
      "transfer", "Time stores and loads through a private daemon, beside one contiguous copy");
  options->AddTo(*app);
  app->add_option("--window", options->shape.window_tokens,
                  "The sliding window of every other layer, in tokens; 0 for none")
      ->check(CLI::Range(0, 1 << 20));
  app->add_option("--addresses", options->addresses,
                  "Shuffled block ids; their slots, in a slot buffer; or any slots, in one")
      ->check(CLI::IsMember({"blocks", "slots", "scattered"}));
  app->add_flag("--by-head", options->shape.by_head,
                "Store each head apart, as engines do that share between tensor-parallel sizes");
  app->add_option("--rounds", options->rounds, "Timed rounds")->check(CLI::Range(1, 10000));
  app->add_flag("--busy", options->busy, "Keep the worker decoding meanwhile");
  return {app, [options] { return RunTransfers(*options); }};
}

}  // namespace kvdepot::bench
