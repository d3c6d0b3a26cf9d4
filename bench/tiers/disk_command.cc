// kvdepot-bench disk: the disk tier beside fio.

#include <absl/strings/str_replace.h>

#include <nlohmann/json.hpp>

#include "bench/commands.h"
#include "bench/tiers/tools.h"
#include "bench/tiers/trial.h"
#include "common/status.h"
#include "server/tiers/disk/lane.h"

namespace kvdepot::bench {
namespace {

struct DiskArguments {
  TierLoad load;
  std::string path = ".";
  bool fallback = false;
};

// `direction` is "read" or "write".
absl::StatusOr<double> RunFio(std::vector<std::string> command, const std::string& direction) {
  command.emplace_back(direction == "read" ? "--rw=randread" : "--rw=write");
  KVD_ASSIGN_OR_RETURN(const std::string output, RunTool(command));
  const auto report =
      nlohmann::json::parse(output.substr(std::min(output.find('{'), output.size())));
  return report.at("jobs").at(0).at(direction).at("bw_bytes").get<double>();
}

absl::Status RunDisk(const DiskArguments& arguments) {
  const TierLoad& load = arguments.load;
  KVD_ASSIGN_OR_RETURN(const std::string fio, FindTool({"fio"}, "fio"));
  const ScratchFolder folder(arguments.path);
  // Just over a round, so that the tier, like fio, keeps writing over the same blocks.
  const uint64_t block_bytes = tiers::disk::WholeBlocks(load.record_bytes);
  const uint64_t round_bytes = load.records() * block_bytes;
  KVD_ASSIGN_OR_RETURN(
      const auto tier,
      tiers::OpenDisk(
          {.path = folder.path() / "tier",
           .bytes = std::max(round_bytes, load.records() * 16 * kKiB) / 32 * 33 + kMiB,
           .io = arguments.fallback ? tiers::IoMode::kFallback : tiers::IoMode::kAuto}));

  const std::string mode = tier->GetReport().mode;
  // At least as much under way as the tier has.
  const uint64_t depth = std::clamp<uint64_t>(tiers::disk::Lane::kBufferBytes / block_bytes, 32,
                                              tiers::disk::IoQueue::kDepth);
  const std::vector<std::string> command = {
      "/usr/bin/env",
      "GLIBC_TUNABLES=glibc.malloc.hugetlb=1",  // Its buffers get huge pages, as the tier's do.
      fio,
      "--name=limit",
      "--filename=" + absl::StrReplaceAll((folder.path() / "fio").string(), {{":", "\\:"}}),
      fmt::format("--size={}", round_bytes),
      fmt::format("--bs={}", block_bytes),
      mode.starts_with("io_uring") ? "--ioengine=io_uring" : "--ioengine=psync",
      mode.ends_with("direct") ? "--direct=1" : "--invalidate=0",
      fmt::format("--iodepth={}", depth),
      "--end_fsync=1",
      "--output-format=json"};
  return CompareTier(load, *tier,
                     {.name = "fio",
                      .write = [&] { return RunFio(command, "write"); },
                      .read = [&] { return RunFio(command, "read"); }});
}

}  // namespace

Command AddDisk(CLI::App& parent) {
  const auto arguments = std::make_shared<DiskArguments>();
  CLI::App* const app =
      parent.add_subcommand("disk", "Time the disk tier's writes and reads, beside fio");
  app->add_option("--path", arguments->path, "A folder on the disk; needs twice --size free")
      ->check(CLI::ExistingDirectory)
      ->capture_default_str();
  app->add_flag("--fallback", arguments->fallback, "Use threads and the page cache");
  arguments->load.AddOptions(*app);
  return {app, [arguments] { return RunDisk(*arguments); }};
}

}  // namespace kvdepot::bench
