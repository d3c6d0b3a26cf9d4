// kvdepot-bench transfer: its arguments and its report.

#include <nlohmann/json.hpp>
#include <thread>

#include "bench/commands.h"
#include "bench/transfer/trial.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::bench {
namespace {

struct TransferArguments {
  TransferOptions options{.threads = std::clamp(std::thread::hardware_concurrency(), 1U, 4U)};
  std::string backend = "auto";
  bool json = false;
};

double Rate(uint64_t bytes, double seconds) { return static_cast<double>(bytes) / seconds / 1e9; }

auto Directions(const TransferResult& result) {
  return std::array{std::pair(std::string("load"), result.load),
                    std::pair(std::string("store"), result.store)};
}

std::string DeviceOf(const TransferOptions& options) {
  return options.backend == harness::Backend::kCuda
             ? harness::FindGpu().value_or("a GPU")
             : fmt::format("{} CPU threads", options.threads);
}

void PrintJson(const TransferOptions& options, const absl::StatusOr<TransferResult>& result) {
  nlohmann::ordered_json report = {{"backend", NameOf(options.backend)},
                                   {"device", DeviceOf(options)},
                                   {"page_bytes", options.shape.page_bytes()},
                                   {"addresses", options.addresses},
                                   {"path", options.path},
                                   {"busy", options.busy},
                                   {"rounds", options.rounds},
                                   {"verified", result.ok()}};
  if (result.ok()) {
    report["bytes"] = result->bytes;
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

void PrintTable(const TransferOptions& options, const TransferResult& result) {
  fmt::print("{} in {} pages on {}; median of {} rounds, every byte verified\n",
             FormatBytes(result.bytes), FormatBytes(options.shape.page_bytes()), DeviceOf(options),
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
}

absl::Status Run(TransferArguments& arguments) {
  TransferOptions& options = arguments.options;
  KVD_ASSIGN_OR_RETURN(options.backend, harness::ChooseBackend(arguments.backend));
  const absl::StatusOr<TransferResult> result = MeasureTransfers(options);
  if (arguments.json) {
    PrintJson(options, result);
  } else if (result.ok()) {
    PrintTable(options, *result);
  }
  return result.status();
}

}  // namespace

Command AddTransfer(CLI::App& parent) {
  const auto arguments = std::make_shared<TransferArguments>();
  TransferOptions& options = arguments->options;
  CLI::App* const app = parent.add_subcommand(
      "transfer", "Time stores and loads through a private daemon, beside one contiguous copy");
  app->option_defaults()->always_capture_default();
  app->add_option("--backend", arguments->backend, "Where the worker keeps its KV")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}));
  app->add_option("--tokens", options.tokens, "The prompt's length")->check(CLI::Range(1, 1 << 20));
  app->add_option("--layers", options.shape.layers, "Layers")->check(CLI::Range(1, 1024));
  app->add_option("--heads", options.shape.heads, "KV heads")->check(CLI::Range(1, 256));
  app->add_option("--head-size", options.shape.head_size, "Elements in a head, of 2 bytes each")
      ->check(CLI::Range(1, 4096));
  app->add_option("--block-tokens", options.shape.block_tokens, "Tokens in a block")
      ->check(CLI::Range(1, 4096));
  app->add_option("--addresses", options.addresses,
                  "Shuffled block ids; their slots, in a slot buffer; or any slots, in one")
      ->check(CLI::IsMember({"blocks", "slots", "scattered"}));
  app->add_option("--path", options.path, "The daemon's transfer.path")
      ->check(CLI::IsMember({"auto", "direct", "staged"}));
  app->add_option("--threads", options.threads,
                  "Threads of the daemon and the limit, without a GPU")
      ->check(CLI::Range(1, 256));
  app->add_option("--rounds", options.rounds, "Timed rounds")->check(CLI::Range(1, 10000));
  app->add_flag("--busy", options.busy, "Keep the worker computing meanwhile");
  app->add_flag("--json", arguments->json, "Print one JSON object");
  return {app, [arguments] { return Run(*arguments); }};
}

}  // namespace kvdepot::bench
