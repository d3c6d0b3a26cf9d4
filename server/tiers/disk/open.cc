// Opening a disk tier, and finding out beforehand how that would go.

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include "common/files.h"
#include "common/status.h"
#include "common/text.h"
#include "server/tiers/disk/disk_tier.h"
#include "server/tiers/disk/files.h"

namespace kvdepot::tiers {
namespace {

namespace fs = std::filesystem;

absl::Status CheckOptions(const DiskOptions& options) {
  if (options.path.empty()) return InvalidArgument("the disk tier has no path; name a folder");
  return disk::Manifest::For(options.bytes).status();
}

absl::StatusOr<disk::Tokens> LoadTokens(const disk::Folder& folder, bool has_records) {
  const auto bytes = disk::ReadFile(
      folder.tokens_path(), (folder.manifest().most_tokens() + 1) * sizeof(disk::TokenEntry));
  if (bytes.ok()) {
    if (std::optional<disk::Tokens> tokens = disk::Tokens::Decode(*bytes)) return *tokens;
  } else if (!absl::IsNotFound(bytes.status())) {
    return bytes.status();
  }
  if (has_records) spdlog::warn("the disk tier starts empty: its purge tokens are lost or damaged");
  const disk::Tokens tokens;
  KVD_RETURN_IF_ERROR(disk::ReplaceFile(folder.tokens_path(), tokens.Encode()));
  return tokens;
}

absl::StatusOr<std::string> ProbeFolder(const DiskOptions& options) {
  KVD_RETURN_IF_ERROR(CheckOptions(options));
  const fs::path nearest = NearestExisting(options.path);
  if (access((nearest / ".").c_str(), R_OK | W_OK | X_OK) != 0) {
    return SystemError(fmt::format(
        "cannot write in {} (give the daemon's user that right, or the disk tier another path)",
        Quote(nearest.string())));
  }
  KVD_ASSIGN_OR_RETURN(const auto manifest, disk::ReadManifest(options.path));
  const bool is_made = manifest && manifest->bytes == options.bytes;
  if (!is_made) KVD_RETURN_IF_ERROR(disk::CheckRoom(nearest, options.bytes));
  return fmt::format("{} {} a disk tier of {}{}", Quote(options.path),
                     is_made ? "holds" : "has room for", FormatBytes(options.bytes),
                     manifest && !is_made ? ", which will replace the one that is there" : "");
}

Finding ProbeDirectIo(const fs::path& folder) {
  const UniqueFd nameless(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!nameless.valid() || ftruncate(nameless.get(), 2 * disk::kBlockBytes) != 0) {
    return {Finding::kWarning, "cannot try direct I/O here; the running daemon shows its mode"};
  }
  if (disk::UseDirectIo(nameless)) return {Finding::kFine, "direct I/O is available"};
  return {Finding::kWarning,
          "this file system has no direct I/O, so records will fill the page cache; prefer a "
          "folder on ext4 or XFS"};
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
  KVD_RETURN_IF_ERROR(CheckOptions(options));
  KVD_ASSIGN_OR_RETURN(std::unique_ptr<disk::Folder> folder, disk::Folder::Open(options));
  KVD_ASSIGN_OR_RETURN(std::deque<disk::Listing> listings, disk::ReadIndex(*folder));
  KVD_ASSIGN_OR_RETURN(disk::Tokens tokens, LoadTokens(*folder, !listings.empty()));
  return std::make_unique<disk::DiskTier>(options, std::move(folder), std::move(tokens),
                                          std::move(listings));
}

uint64_t MemoryFor(const DiskOptions& options) {
  constexpr uint64_t kBytesPerRecord = 130;  // In the catalog.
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
