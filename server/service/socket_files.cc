#include "server/service/socket_files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <filesystem>

#include "common/sockets.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::service {
namespace {

std::array<std::string, 3> SocketsAt(const std::string& socket) {
  return {socket, DescriptorSocketPath(socket), AdminSocketPath(socket)};
}

// With `passable`, others can get to the sockets, whose own permissions then decide. A folder that
// the operator has made is left as it is.
absl::Status MakeFolder(const std::string& socket, bool passable) {
  std::filesystem::path folder;
  for (const std::filesystem::path& part : std::filesystem::path(socket).parent_path()) {
    folder /= part;
    if (mkdir(folder.c_str(), 0700) == 0) {
      if (passable) chmod(folder.c_str(), 0711);
    } else if (errno != EEXIST) {
      return absl::FailedPreconditionError(
          MessageOf(SystemError("cannot make the folder " + Quote(folder.string()))) +
          "; choose another --socket");
    }
  }
  KVD_RETURN_IF_ERROR(CheckSocketFolder(socket));
  if (passable && socket == DefaultSocketPath()) chmod(folder.c_str(), 0711);
  return absl::OkStatus();
}

absl::Status OpenToGroup(const std::string& path, std::optional<gid_t> group, const char* key) {
  if (!group || (lchown(path.c_str(), -1, *group) == 0 && chmod(path.c_str(), 0660) == 0)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(fmt::format(
      "{}: {}; add the daemon's user to that group", key,
      MessageOf(SystemError(fmt::format("cannot give {} to group {}", Quote(path), *group)))));
}

// Zeros if there is none. A socket's inode is not reused while it is open.
std::pair<dev_t, ino_t> FileAt(const std::string& path) {
  struct stat file{};
  return lstat(path.c_str(), &file) == 0 ? std::pair(file.st_dev, file.st_ino)
                                         : std::pair<dev_t, ino_t>();
}

absl::Status RemoveSocket(const std::string& path) {
  struct stat file{};
  if (lstat(path.c_str(), &file) != 0) return absl::OkStatus();
  if (!S_ISSOCK(file.st_mode)) {
    return absl::AlreadyExistsError(
        fmt::format("{} exists and is not a socket; choose another --socket", Quote(path)));
  }
  return unlink(path.c_str()) == 0 ? absl::OkStatus() : SystemError("cannot remove " + Quote(path));
}

}  // namespace

absl::StatusOr<std::unique_ptr<SocketFiles>> SocketFiles::Claim(const std::string& socket,
                                                                const config::Access& access) {
  KVD_RETURN_IF_ERROR(MakeFolder(socket, access.group || access.admin_group));
  const std::string lock_path = socket + ".lock";
  UniqueFd lock(open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock.valid()) return SystemError("cannot open " + Quote(lock_path));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::AlreadyExistsError(fmt::format(
        "another kvdepotd is serving at {}; stop it, or choose another --socket", Quote(socket)));
  }
  for (const std::string& path : SocketsAt(socket)) KVD_RETURN_IF_ERROR(RemoveSocket(path));
  return std::unique_ptr<SocketFiles>(new SocketFiles(socket, std::move(lock)));
}

SocketFiles::~SocketFiles() {
  for (const std::string& path : SocketsAt(socket_)) {
    if (files_.empty() || FileAt(path) == files_[path]) RemoveSocket(path).IgnoreError();
  }
}

void SocketFiles::Remember() {
  for (const std::string& path : SocketsAt(socket_)) files_[path] = FileAt(path);
}

absl::Status SocketFiles::CheckIntact() const {
  for (const auto& [path, file] : files_) {
    if (FileAt(path) == file) continue;
    return absl::FailedPreconditionError(fmt::format(
        "the socket {} has been deleted or replaced, so nobody can reach this daemon; start it "
        "again, with a --socket in a folder that nothing cleans up",
        Quote(path)));
  }
  return absl::OkStatus();
}

absl::Status OpenSocketsToGroups(const std::string& socket, const config::Access& access) {
  KVD_RETURN_IF_ERROR(OpenToGroup(socket, access.group, "access.group"));
  KVD_RETURN_IF_ERROR(OpenToGroup(DescriptorSocketPath(socket), access.group, "access.group"));
  return OpenToGroup(AdminSocketPath(socket), access.admin_group, "access.admin_group");
}

}  // namespace kvdepot::service
