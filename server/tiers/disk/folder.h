#pragma once

#include <filesystem>
#include <optional>

#include "common/unique_fd.h"
#include "server/tiers/disk/format.h"

namespace kvdepot::tiers::disk {

std::filesystem::path ManifestPath(const std::filesystem::path& folder);
std::filesystem::path IndexPath(const std::filesystem::path& folder);
std::filesystem::path DataPath(const std::filesystem::path& folder, size_t number);
std::filesystem::path JournalPath(const std::filesystem::path& folder);

// Whether it is sealed, and its files fit in the size that it was made for.
bool IsUsable(const Manifest& manifest);

// The manifest in a folder: unset if there is none or it is damaged, and an error if it is of an
// unknown kind.
absl::StatusOr<std::optional<Manifest>> ReadManifest(const std::filesystem::path& folder);

// Fails unless a tier of `bytes` fits in the folder, in place of the one that is there.
absl::Status CheckRoom(const std::filesystem::path& folder, uint64_t bytes);

// The open files of a disk tier, and the lock that keeps other daemons out. Files of other names
// are left alone. Descriptors keep their numbers, even when the files are made anew.
class Folder {
 public:
  // Resizes files that were made for another size. Starts afresh if they are missing or incomplete.
  static absl::StatusOr<std::unique_ptr<Folder>> Open(const DiskOptions& options);

  // Fails if a file has been deleted or cut. Does no I/O.
  absl::Status CheckFiles() const;
  // Replaces the index and the data with empty files.
  absl::Status MakeFiles();
  absl::Status Sync() const;

  const Manifest& manifest() const { return manifest_; }
  const UniqueFd& index() const { return files_.back(); }
  const UniqueFd& data(size_t number) const { return files_[number]; }
  std::filesystem::path tokens_path() const { return path_ / "kvdepot.tokens"; }
  const std::filesystem::path& path() const { return path_; }
  std::string name() const;
  bool direct() const { return direct_; }

 private:
  Folder(std::filesystem::path path, UniqueFd lock, const Manifest& manifest);

  // Returns a NotFound error if there is nothing to keep.
  static absl::Status Resize(const std::filesystem::path& path, const Manifest& from,
                             const Manifest& to);

  std::filesystem::path PathOf(size_t file) const;
  uint64_t SizeOf(size_t file) const;
  absl::Status OpenFiles();
  absl::Status Adopt(size_t file, absl::StatusOr<UniqueFd> opened);
  absl::Status RemoveFiles() const;

  const std::filesystem::path path_;
  const UniqueFd lock_;
  const Manifest manifest_;
  std::vector<UniqueFd> files_;  // The data, and then the index.
  bool direct_ = false;
};

}  // namespace kvdepot::tiers::disk
