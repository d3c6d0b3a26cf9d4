#include "server/tiers/disk/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/status.h"
#include "common/text.h"
#include "server/tiers/disk/format.h"

namespace kvdepot::tiers::disk {
namespace {

absl::Status SyncFolderOf(const std::filesystem::path& path) {
  const UniqueFd folder(open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder.valid() && fsync(folder.get()) == 0) return absl::OkStatus();
  return SystemError("cannot sync " + Quote(path.parent_path().string()));
}

}  // namespace

absl::StatusOr<UniqueFd> OpenFile(const std::filesystem::path& path, int flags) {
  UniqueFd file(open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!file.valid()) return SystemError("cannot open " + Quote(path.string()));
  return file;
}

absl::StatusOr<std::vector<std::byte>> ReadFile(const std::filesystem::path& path,
                                                size_t most_bytes) {
  KVD_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(path, O_RDONLY));
  std::vector<std::byte> bytes(most_bytes);
  const ssize_t length = read(file.get(), bytes.data(), bytes.size());
  if (length < 0) return SystemError("cannot read " + Quote(path.string()));
  bytes.resize(length);
  return bytes;
}

absl::Status ReplaceFile(const std::filesystem::path& path, std::span<const std::byte> bytes) {
  const std::string draft = path.string() + ".new";
  KVD_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(draft, O_WRONLY | O_CREAT | O_TRUNC));
  absl::Status status = Within(Quote(draft), WriteAt(file, 0, bytes));
  if (status.ok() && (fsync(file.get()) != 0 || rename(draft.c_str(), path.c_str()) != 0)) {
    status = SystemError("cannot replace " + Quote(path.string()));
  }
  if (status.ok()) return SyncFolderOf(path);
  unlink(draft.c_str());
  return status;
}

absl::Status RemoveFile(const std::filesystem::path& path) {
  if (unlink(path.c_str()) == 0) return SyncFolderOf(path);
  return errno == ENOENT ? absl::OkStatus() : SystemError("cannot remove " + Quote(path.string()));
}

absl::StatusOr<UniqueFd> MakeFile(const std::filesystem::path& path, uint64_t bytes) {
  KVD_ASSIGN_OR_RETURN(UniqueFd file, OpenFile(path, O_RDWR | O_CREAT | O_EXCL));
  KVD_RETURN_IF_ERROR(Within(Quote(path.string()), Reserve(file, bytes)));
  if (ftruncate(file.get(), bytes) == 0) return file;
  return SystemError(
      fmt::format("cannot reserve {} for {}", FormatBytes(bytes), Quote(path.string())));
}

absl::Status Reserve(const UniqueFd& file, uint64_t bytes) {
  while (fallocate(file.get(), FALLOC_FL_KEEP_SIZE, 0, bytes) != 0 && errno != EOPNOTSUPP) {
    if (errno != EINTR) return SystemError("cannot reserve " + FormatBytes(bytes));
  }
  return absl::OkStatus();
}

absl::Status ReadAt(const UniqueFd& file, uint64_t offset, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t length = pread(file.get(), bytes.data(), bytes.size(), offset);
    if (length < 0) return SystemError("cannot read");
    if (length == 0) return absl::DataLossError("cannot read beyond the end of a file");
    bytes = bytes.subspan(length);
    offset += length;
  }
  return absl::OkStatus();
}

absl::Status WriteAt(const UniqueFd& file, uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t length = pwrite(file.get(), bytes.data(), bytes.size(), offset);
    if (length < 0) return SystemError("cannot write");
    bytes = bytes.subspan(length);
    offset += length;
  }
  return absl::OkStatus();
}

bool IsIntact(const UniqueFd& file, uint64_t bytes) {
  struct stat facts{};
  return fstat(file.get(), &facts) == 0 && facts.st_nlink > 0 &&
         static_cast<uint64_t>(facts.st_size) == bytes;
}

bool UseDirectIo(const UniqueFd& file) {
  const int flags = fcntl(file.get(), F_GETFL);
  if (fcntl(file.get(), F_SETFL, flags | O_DIRECT) != 0) return false;
  // Some file systems take the flag, and then refuse the I/O or want larger blocks.
  alignas(kBlockBytes) std::array<std::byte, kBlockBytes> block{};
  if (pread(file.get(), block.data(), block.size(), kBlockBytes) >= 0) return true;
  fcntl(file.get(), F_SETFL, flags);
  return false;
}

}  // namespace kvdepot::tiers::disk
