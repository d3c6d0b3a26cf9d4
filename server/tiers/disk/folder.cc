#include "server/tiers/disk/folder.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "common/status.h"
#include "common/text.h"
#include "server/tiers/disk/files.h"
#include "server/tiers/disk/resize.h"

namespace kvdepot::tiers::disk {
namespace {

namespace fs = std::filesystem;

constexpr uint32_t kMostDataFiles = 64;

// All that a tier of any size may have, the manifest first.
std::vector<fs::path> PossiblePaths(const fs::path& folder) {
  std::vector<fs::path> paths = {ManifestPath(folder), IndexPath(folder)};
  for (size_t i = 0; i < kMostDataFiles; ++i) paths.push_back(DataPath(folder, i));
  return paths;
}

absl::StatusOr<UniqueFd> Lock(const fs::path& path) {
  std::error_code error;
  if (fs::create_directories(path, error)) fs::permissions(path, fs::perms::owner_all, error);
  if (error) {
    return absl::FailedPreconditionError(
        fmt::format("cannot make the folder {}: {}; give the disk tier another path",
                    Quote(path.string()), error.message()));
  }
  UniqueFd folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.valid() && flock(folder.get(), LOCK_EX | LOCK_NB) == 0) return folder;
  if (errno != EWOULDBLOCK) return SystemError("cannot lock " + Quote(path.string()));
  return absl::AlreadyExistsError(
      fmt::format("another kvdepotd is using {}; stop it, or give the disk tier another path",
                  Quote(path.string())));
}

}  // namespace

fs::path ManifestPath(const fs::path& folder) { return folder / "kvdepot.manifest"; }
fs::path IndexPath(const fs::path& folder) { return folder / "kvdepot.index"; }
fs::path DataPath(const fs::path& folder, size_t number) {
  return folder / fmt::format("kvdepot.data.{}", number);
}
fs::path JournalPath(const fs::path& folder) { return folder / "kvdepot.resize"; }

bool IsUsable(const Manifest& manifest) {
  return manifest.seal == SealOf(manifest) && manifest.data_files > 0 &&
         manifest.data_files <= kMostDataFiles && manifest.data_file_bytes > 0 &&
         manifest.data_file_bytes % kBlockBytes == 0 &&
         manifest.data_file_bytes <= manifest.bytes / manifest.data_files &&
         manifest.index_slots > 0 &&
         manifest.index_slots <= (manifest.bytes - manifest.ring_bytes()) / sizeof(IndexEntry);
}

absl::StatusOr<std::optional<Manifest>> ReadManifest(const fs::path& folder) {
  const auto bytes = ReadFile(ManifestPath(folder), sizeof(Manifest));
  if (absl::IsNotFound(bytes.status())) return std::nullopt;
  KVD_RETURN_IF_ERROR(bytes.status());
  Manifest manifest;
  std::ranges::copy(*bytes, reinterpret_cast<std::byte*>(&manifest));
  if (manifest.magic != Manifest().magic) {
    return absl::FailedPreconditionError(
        fmt::format("{} is not kvdepot's; delete it, or give the disk tier another path",
                    Quote(ManifestPath(folder).string())));
  }
  if (manifest.version > Manifest::kVersion) {
    return absl::FailedPreconditionError(fmt::format(
        "{} holds a disk tier of format {}, and this kvdepot knows formats up to {}; upgrade "
        "kvdepot, empty the folder, or give the disk tier another path",
        Quote(folder.string()), manifest.version, Manifest::kVersion));
  }
  return IsUsable(manifest) ? std::optional(manifest) : std::nullopt;
}

absl::Status CheckRoom(const fs::path& folder, uint64_t bytes) {
  struct statvfs disk{};
  if (statvfs(folder.c_str(), &disk) != 0) {
    return SystemError("cannot look at " + Quote(folder.string()));
  }
  uint64_t room = disk.f_bavail * disk.f_frsize;
  for (const fs::path& path : PossiblePaths(folder)) {
    if (struct stat file{}; lstat(path.c_str(), &file) == 0) room += file.st_blocks * 512;
  }
  if (room >= bytes || disk.f_blocks == 0) return absl::OkStatus();  // Some state no size.
  return absl::ResourceExhaustedError(
      fmt::format("the disk tier needs {}, and {} has room for {}; free some, or lower its size",
                  FormatBytes(bytes), Quote(folder.string()), FormatBytes(room)));
}

absl::StatusOr<std::unique_ptr<Folder>> Folder::Open(const DiskOptions& options) {
  KVD_ASSIGN_OR_RETURN(const Manifest fresh, Manifest::For(options.bytes));
  KVD_ASSIGN_OR_RETURN(UniqueFd lock, Lock(options.path));
  KVD_RETURN_IF_ERROR(ReadManifest(options.path).status());  // A newer format is left untouched.
  KVD_RETURN_IF_ERROR(FinishResize(options.path));
  KVD_ASSIGN_OR_RETURN(const std::optional<Manifest> found, ReadManifest(options.path));
  const bool fits = found && found->bytes == options.bytes;
  std::unique_ptr<Folder> folder(new Folder(options.path, std::move(lock), fits ? *found : fresh));

  absl::Status opened = found ? absl::OkStatus() : absl::NotFoundError("it has no manifest");
  if (found && !fits) opened = Resize(options.path, *found, fresh);
  if (opened.ok()) opened = folder->OpenFiles();
  if (!opened.ok()) {
    if (!absl::IsNotFound(opened)) return opened;
    KVD_RETURN_IF_ERROR(CheckRoom(options.path, options.bytes));
    if (found) spdlog::warn("the disk tier starts empty: {}", MessageOf(opened));
    KVD_RETURN_IF_ERROR(folder->MakeFiles());
  }
  const std::span data = std::span(folder->files_).first(folder->manifest_.data_files);
  folder->direct_ = options.io == IoMode::kAuto && std::ranges::all_of(data, UseDirectIo);
  return folder;
}

absl::Status Folder::Resize(const fs::path& path, const Manifest& from, const Manifest& to) {
  if (from.data_files != to.data_files) return absl::NotFoundError("its files cannot be resized");
  if (to.bytes > from.bytes) KVD_RETURN_IF_ERROR(CheckRoom(path, to.bytes));
  Folder old(path, UniqueFd(), from);
  KVD_RETURN_IF_ERROR(old.OpenFiles());
  KVD_RETURN_IF_ERROR(PlanResize(old, to));
  return FinishResize(path);
}

Folder::Folder(fs::path path, UniqueFd lock, const Manifest& manifest)
    : path_(std::move(path)),
      lock_(std::move(lock)),
      manifest_(manifest),
      files_(manifest.data_files + 1) {}

absl::Status Folder::CheckFiles() const {
  for (size_t i = 0; i < files_.size(); ++i) {
    if (IsIntact(files_[i], SizeOf(i))) continue;
    return absl::NotFoundError(
        fmt::format("{} was deleted or cut; keep cleaners away from the disk tier's folder",
                    Quote(PathOf(i).string())));
  }
  return absl::OkStatus();
}

absl::Status Folder::MakeFiles() {
  // A new folder of the same name is not under this lock.
  if (struct stat folder{}; fstat(lock_.get(), &folder) != 0 || folder.st_nlink == 0) {
    return absl::NotFoundError(name() + " was deleted; restart kvdepotd to make it again");
  }
  KVD_RETURN_IF_ERROR(RemoveFiles());
  absl::Status status;
  for (size_t i = 0; i < files_.size() && status.ok(); ++i) {
    // An old file keeps its space for as long as it is open.
    if (files_[i].valid()) std::ignore = ftruncate(files_[i].get(), 0);
    status = Adopt(i, MakeFile(PathOf(i), SizeOf(i)));
  }
  if (status.ok()) status = ReplaceFile(ManifestPath(path_), StoredForm(manifest_));
  if (!status.ok()) RemoveFiles().IgnoreError();
  return status;
}

absl::Status Folder::Sync() const {
  for (size_t i = 0; i < files_.size(); ++i) {
    if (fdatasync(files_[i].get()) != 0) {
      return SystemError("cannot sync " + Quote(PathOf(i).string()));
    }
  }
  return absl::OkStatus();
}

std::string Folder::name() const { return Quote(path_.string()); }

fs::path Folder::PathOf(size_t file) const {
  return file < manifest_.data_files ? DataPath(path_, file) : IndexPath(path_);
}

uint64_t Folder::SizeOf(size_t file) const {
  return file < manifest_.data_files ? manifest_.data_file_bytes : manifest_.index_bytes();
}

absl::Status Folder::OpenFiles() {
  std::vector<UniqueFd> files(files_.size());
  for (size_t i = 0; i < files.size(); ++i) {
    KVD_ASSIGN_OR_RETURN(files[i], OpenFile(PathOf(i), O_RDWR));
    flock(files[i].get(), LOCK_EX);  // Waits for the last writes of a killed daemon.
    if (!IsIntact(files[i], SizeOf(i))) {
      return absl::NotFoundError(Quote(PathOf(i).string()) + " was cut");
    }
  }
  files_ = std::move(files);
  return absl::OkStatus();
}

absl::Status Folder::Adopt(size_t file, absl::StatusOr<UniqueFd> opened) {
  KVD_RETURN_IF_ERROR(opened.status());
  flock(opened->get(), LOCK_EX);
  if (direct_ && file < manifest_.data_files) UseDirectIo(*opened);
  if (!files_[file].valid()) {
    files_[file] = *std::move(opened);
  } else if (dup3(opened->get(), files_[file].get(), O_CLOEXEC) < 0) {
    return SystemError("cannot reopen " + Quote(PathOf(file).string()));
  }
  return absl::OkStatus();
}

absl::Status Folder::RemoveFiles() const {
  for (const fs::path& path : PossiblePaths(path_)) KVD_RETURN_IF_ERROR(RemoveFile(path));
  return absl::OkStatus();
}

}  // namespace kvdepot::tiers::disk
