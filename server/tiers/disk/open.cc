// Opening a disk tier, and finding out beforehand how that would go.

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <future>
#include <set>

#include "common/files.h"
#include "common/status.h"
#include "common/text.h"
#include "server/tiers/disk/disk_set.h"
#include "server/tiers/disk/files.h"

namespace kvdepot::tiers {
namespace {

namespace fs = std::filesystem;

absl::Status CheckOptions(const DiskOptions& options) {
  if (options.path.empty()) return InvalidArgument("the disk tier has no path; name a folder");
  return disk::Manifest::For(options.bytes).status();
}

// What a folder holds.
struct Recovered {
  std::unique_ptr<disk::Folder> folder;
  std::deque<disk::Listing> listings;
  disk::Tokens tokens;
};

absl::StatusOr<Recovered> Recover(const DiskOptions& options) {
  KVD_RETURN_IF_ERROR(CheckOptions(options));
  Recovered found;
  KVD_ASSIGN_OR_RETURN(found.folder, disk::Folder::Open(options));
  KVD_ASSIGN_OR_RETURN(found.listings, disk::ReadIndex(*found.folder));
  KVD_ASSIGN_OR_RETURN(const auto tokens, disk::Tokens::Read(found.folder->tokens_path()));
  if (tokens) {
    found.tokens = *tokens;
    return found;
  }
  if (!found.listings.empty()) {
    spdlog::warn("{} starts empty: its purge tokens are lost or damaged", found.folder->name());
  }
  KVD_RETURN_IF_ERROR(disk::ReplaceFile(found.folder->tokens_path(), found.tokens.Encode()));
  return found;
}

// Applies the purges that the folder has missed.
absl::Status CatchUp(Recovered& found, const std::set<disk::NumberedPurge>& purges) {
  size_t missed = 0;
  for (const disk::NumberedPurge& purge : purges) {
    if (!found.tokens.Lacks(purge)) continue;
    found.tokens.Apply(purge, found.folder->manifest().most_tokens());
    ++missed;
  }
  if (missed == 0) return absl::OkStatus();
  spdlog::info("{} has missed {} of the purges, and applies them now", found.folder->name(),
               missed);
  return disk::ReplaceFile(found.folder->tokens_path(), found.tokens.Encode());
}

std::unique_ptr<disk::DiskTier> TierOf(const DiskOptions& options, Recovered found) {
  return std::make_unique<disk::DiskTier>(options, std::move(found.folder), std::move(found.tokens),
                                          std::move(found.listings));
}

absl::StatusOr<std::string> ProbeFolder(const DiskOptions& options) {
  KVD_RETURN_IF_ERROR(CheckOptions(options));
  const fs::path nearest = NearestExisting(options.path);
  if (access((nearest / ".").c_str(), R_OK | W_OK | X_OK) != 0) {
    const char* const fix =
        errno == EROFS ? "mount it writable, or add it to the systemd unit's ReadWritePaths"
                       : "give the daemon's user that right, or the disk tier another path";
    return SystemError(fmt::format("cannot write in {} ({})", Quote(nearest.string()), fix));
  }
  KVD_ASSIGN_OR_RETURN(const auto manifest, disk::ReadManifest(options.path));
  const bool is_made = manifest && manifest->bytes == options.bytes;
  if (!manifest || manifest->bytes < options.bytes) {
    KVD_RETURN_IF_ERROR(disk::CheckRoom(nearest, options.bytes));
  }
  return fmt::format(
      "{} {} a disk tier of {}{}", Quote(options.path), is_made ? "holds" : "has room for",
      FormatBytes(options.bytes),
      manifest && !is_made ? ", to which the next start resizes the one that is there" : "");
}

Finding ProbeDirectIo(const fs::path& folder) {
  const UniqueFd nameless(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!nameless.valid() || ftruncate(nameless.get(), 2 * disk::kBlockBytes) != 0) {
    return {Finding::kWarning,
            fmt::format("cannot try direct I/O in {}; the running daemon shows its mode",
                        Quote(folder.string()))};
  }
  if (disk::UseDirectIo(nameless)) return {Finding::kFine, "direct I/O is available"};
  return {Finding::kWarning, fmt::format("{} has no direct I/O, so records will fill the page "
                                         "cache; prefer a folder on ext4 or XFS",
                                         Quote(folder.string()))};
}

Finding ProbeUring() {
  const absl::Status status = disk::OpenUringQueue().status();
  if (status.ok()) return {Finding::kFine, "io_uring is available"};
  return {Finding::kWarning, MessageOf(status) +
                                 "; threads will do the I/O, unless the container's seccomp "
                                 "profile and kernel.io_uring_disabled allow it"};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tier>> OpenDisk(const DiskOptions& options) {
  KVD_ASSIGN_OR_RETURN(Recovered found, Recover(options));
  return TierOf(options, std::move(found));
}

absl::StatusOr<std::unique_ptr<Tier>> OpenDisks(std::span<const DiskOptions> folders) {
  if (folders.size() == 1) return OpenDisk(folders.front());
  std::vector<std::future<absl::StatusOr<Recovered>>> recoveries;
  for (const DiskOptions& options : folders) {
    recoveries.push_back(std::async(std::launch::async, Recover, options));
  }
  std::vector<absl::StatusOr<Recovered>> all;
  std::set<disk::NumberedPurge> purges;
  for (auto& recovery : recoveries) {
    const absl::StatusOr<Recovered>& found = all.emplace_back(recovery.get());
    if (absl::IsAlreadyExists(found.status())) return found.status();
    if (found.ok()) std::ranges::copy(found->tokens.purges(), std::inserter(purges, purges.end()));
  }

  std::vector<std::unique_ptr<disk::DiskTier>> tiers;
  std::vector<absl::Status> left_out;
  for (size_t i = 0; i < folders.size(); ++i) {
    const absl::Status status = all[i].ok() ? CatchUp(*all[i], purges) : all[i].status();
    if (status.ok()) {
      tiers.push_back(TierOf(folders[i], *std::move(all[i])));
    } else {
      left_out.push_back(Within(Quote(folders[i].path) + " is left out until a restart", status));
      spdlog::warn("the disk tier: {}", MessageOf(left_out.back()));
    }
  }
  if (tiers.empty())
    return absl::FailedPreconditionError(
        "none of its folders can be used; see why above, or run `kvdepot doctor`");
  return std::make_unique<disk::DiskSet>(std::move(tiers), std::move(left_out));
}

uint64_t MemoryFor(const DiskOptions& options) {
  constexpr uint64_t kBytesPerRecord = 146;  // In the catalog.
  const absl::StatusOr<disk::Manifest> manifest = disk::Manifest::For(options.bytes);
  if (options.path.empty() || !manifest.ok()) return 0;
  return (disk::DiskTier::kReaders + 1) * disk::Lane::kBufferBytes +
         manifest->index_slots * kBytesPerRecord;
}

std::vector<Finding> Probe(const DiskOptions& options) {
  const absl::StatusOr<std::string> folder = ProbeFolder(options);
  if (!folder.ok()) return {{Finding::kProblem, MessageOf(folder.status())}};
  if (options.io == IoMode::kFallback) return {{Finding::kFine, *folder}};
  return {{Finding::kFine, *folder}, ProbeDirectIo(NearestExisting(options.path)), ProbeUring()};
}

}  // namespace kvdepot::tiers
