// kvdepot-bench disk: the disk tier beside fio.

#include "bench/commands.h"
#include "bench/tiers/yardsticks.h"
#include "common/status.h"
#include "server/tiers/disk/format.h"

namespace kvdepot::bench {
namespace {

struct DiskArguments {
  TierLoad load;
  std::string path = ".";
  bool fallback = false;
  bool encrypt = false;
};

absl::Status RunDisk(const DiskArguments& arguments) {
  const TierLoad& load = arguments.load;
  const ScratchFolder folder(arguments.path);
  // Just over a round, so that the tier, like fio, keeps writing over the same blocks.
  const uint64_t block_bytes = tiers::disk::WholeBlocks(
      load.record_bytes + (arguments.encrypt ? tiers::Message::kOverhead : 0));
  const uint64_t round_bytes = load.records() * block_bytes;
  KVD_ASSIGN_OR_RETURN(
      auto tier, tiers::OpenDisk(
                     {.path = folder.path() / "tier",
                      .bytes = std::max(round_bytes, load.records() * 16 * kKiB) / 32 * 33 + kMiB,
                      .io = arguments.fallback ? tiers::IoMode::kFallback : tiers::IoMode::kAuto}));
  KVD_ASSIGN_OR_RETURN(const Yardstick fio,
                       FioYardstick(load, folder.path(), tier->GetReport().mode));
  if (arguments.encrypt) tier = tiers::Encrypted(std::move(tier), "any key", /*reads_plain=*/true);
  return CompareTier(load, *tier, fio);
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
  app->add_flag("--encrypt", arguments->encrypt, "Encrypt the records");
  arguments->load.AddOptions(*app);
  return {app, [arguments] { return RunDisk(*arguments); }};
}

}  // namespace kvdepot::bench
