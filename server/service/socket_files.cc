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

absl::Status MakeFolder(const std::string& socket) {
  const std::filesystem::path folder = std::filesystem::path(socket).parent_path();
  std::error_code error;
  if (!folder.empty()) std::filesystem::create_directories(folder, error);
  if (error) {
    return absl::FailedPreconditionError(
        fmt::format("cannot make the folder {}: {}; choose another --socket",
                    Quote(folder.string()), error.message()));
  }
  return CheckSocketFolder(socket);
}

absl::Status RemoveSocket(const std::string& path) {
  struct stat file {};
  if (lstat(path.c_str(), &file) != 0) return absl::OkStatus();
  if (!S_ISSOCK(file.st_mode)) {
    return absl::AlreadyExistsError(
        fmt::format("{} exists and is not a socket; choose another --socket", Quote(path)));
  }
  return unlink(path.c_str()) == 0 ? absl::OkStatus() : SystemError("cannot remove " + Quote(path));
}

}  // namespace

absl::StatusOr<std::unique_ptr<SocketFiles>> SocketFiles::Claim(const std::string& socket) {
  KVD_RETURN_IF_ERROR(UnixAddress(DescriptorSocketPath(socket)).status());
  KVD_RETURN_IF_ERROR(MakeFolder(socket));
  const std::string lock_path = socket + ".lock";
  UniqueFd lock(open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock.valid()) return SystemError("cannot open " + Quote(lock_path));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::AlreadyExistsError(fmt::format(
        "another kvdepotd is serving at {}; stop it, or choose another --socket", Quote(socket)));
  }
  KVD_RETURN_IF_ERROR(RemoveSocket(socket));
  KVD_RETURN_IF_ERROR(RemoveSocket(DescriptorSocketPath(socket)));
  return std::unique_ptr<SocketFiles>(new SocketFiles(socket, std::move(lock)));
}

SocketFiles::~SocketFiles() {
  RemoveSocket(socket_).IgnoreError();
  RemoveSocket(DescriptorSocketPath(socket_)).IgnoreError();
}

}  // namespace kvdepot::service
