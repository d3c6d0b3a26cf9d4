// kvdepot-bench kernels: its arguments and its report.

#include <nlohmann/json.hpp>

#include "bench/commands.h"
#include "bench/kernels/trials.h"
#include "client/harness/process.h"
#include "client/harness/worker_memory.h"

namespace kvdepot::bench {
namespace {

using Json = nlohmann::ordered_json;

struct KernelArguments {
  std::vector<int> tokens = {1, 16, 256, 1'000, 10'000, 100'000};
  std::string python = "python3";
  bool json = false;
};

constexpr std::array<std::pair<const char*, CacheCase>, 6> kCacheCases = {{
    {"scatter", {}},
    {"gather", {.gather = true}},
    {"scatter_mla", {.mla = true}},
    {"gather_mla", {.gather = true, .mla = true}},
    {"scatter_fp8", {.float8 = true}},
    {"gather_fp8", {.gather = true, .float8 = true}},
}};

// Microseconds for each size.
absl::StatusOr<std::vector<double>> TimeTriton(const KernelArguments& arguments) {
  std::vector<std::string> command = {"/usr/bin/env", arguments.python,
                                      harness::ProgramPath("../share/kvdepot/merge_triton.py")};
  for (const int tokens : arguments.tokens) command.push_back(std::to_string(tokens));
  KVD_ASSIGN_OR_RETURN(const auto script, harness::Process::Start(command));
  if (script->Wait(absl::Minutes(10)) != 0) return absl::FailedPreconditionError(script->errors());
  return Json::parse(script->output()).get<std::vector<double>>();
}

class Report {
 public:
  Report(Rig& rig, bool json) : rig_(rig), json_(json) {
    if (json_) return;
    fmt::print("{:<12}{:>8}{:>11}{:>8}{:>11}{:>9}{:>13}{:>10}\n", "operation", "tokens", "us",
               "GB/s", "copy us", "of copy", "baseline us", "speed-up");
  }

  absl::Status Add(const char* operation, int tokens, const KernelTiming& timing) {
    KVD_ASSIGN_OR_RETURN(const double copy, rig_.CopyMicroseconds(timing.traffic));
    const double ours = timing.microseconds;
    const double baseline = timing.baseline_microseconds;
    Json row = {{"operation", operation},          {"tokens", tokens},
                {"traffic_bytes", timing.traffic}, {"microseconds", ours},
                {"copy_microseconds", copy},       {"copy_ratio", copy / ours}};
    if (baseline > 0)
      row.update({{"baseline_microseconds", baseline}, {"speed_up", baseline / ours}});
    rows_.push_back(row);
    if (json_) return absl::OkStatus();
    fmt::print("{:<12}{:>8}{:>11.2f}{:>8.0f}{:>11.2f}{:>9.2f}{}\n", operation, tokens, ours,
               static_cast<double>(timing.traffic) / ours / 1e3, copy, copy / ours,
               baseline > 0 ? fmt::format("{:>13.2f}{:>10.2f}", baseline, baseline / ours) : "");
    return absl::OkStatus();
  }

  void Finish(const std::string& device, const absl::Status& triton) const {
    if (!triton.ok()) std::cerr << "Triton's merge did not run:\n" << triton.message() << '\n';
    if (json_) {
      const Json all = {
          {"device", device}, {"verified", true}, {"triton_ran", triton.ok()}, {"results", rows_}};
      fmt::print("{}\n", all.dump(2));
    } else {
      fmt::print(
          "On the {}; outputs verified. The baseline is the plain form, or Triton's merge.\n",
          device);
    }
  }

 private:
  Rig& rig_;
  const bool json_;
  Json rows_ = Json::array();
};

absl::Status Run(const KernelArguments& arguments) {
  const absl::StatusOr<std::string> device = harness::FindGpu();
  KVD_RETURN_IF_ERROR(Within("this benchmark needs a GPU", device.status()));
  const absl::StatusOr<std::vector<double>> triton = TimeTriton(arguments);
  KVD_ASSIGN_OR_RETURN(Rig rig, Rig::Create());
  Report report(rig, arguments.json);
  for (const auto& [name, kind] : kCacheCases) {
    for (const int tokens : arguments.tokens) {
      KVD_ASSIGN_OR_RETURN(const KernelTiming timing, TimeCacheCopy(rig, kind, tokens));
      KVD_RETURN_IF_ERROR(report.Add(name, tokens, timing));
    }
  }
  for (size_t i = 0; i < arguments.tokens.size(); ++i) {
    KVD_ASSIGN_OR_RETURN(KernelTiming timing, TimeMerge(rig, arguments.tokens[i]));
    if (triton.ok()) timing.baseline_microseconds = triton->at(i);
    KVD_RETURN_IF_ERROR(report.Add("merge", arguments.tokens[i], timing));
  }
  report.Finish(*device, triton.status());
  return absl::OkStatus();
}

}  // namespace

Command AddKernels(CLI::App& parent) {
  const auto arguments = std::make_shared<KernelArguments>();
  CLI::App* const app = parent.add_subcommand(
      "kernels", "Time the kernel library on a GPU, beside a copy and a baseline");
  app->option_defaults()->always_capture_default();
  app->add_option("--tokens", arguments->tokens, "The sizes")->check(CLI::Range(1, 1'000'000));
  app->add_option("--python", arguments->python, "A Python that has torch and Triton");
  app->add_flag("--json", arguments->json, "Print one JSON object");
  return {app, [arguments] { return Run(*arguments); }};
}

}  // namespace kvdepot::bench
