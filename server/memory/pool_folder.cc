#include "server/memory/pool_folder.h"

#include <absl/strings/numbers.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/mman.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <filesystem>
#include <vector>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::memory {
namespace {

constexpr const char* kCatalogName = "kvdepot.catalog";
constexpr std::string_view kSegmentPrefix = "kvdepot.segment.";

std::string SegmentName(uint32_t number) { return fmt::format("{}{}", kSegmentPrefix, number); }

std::optional<uint32_t> SegmentNumber(const std::string& name) {
  uint32_t number = 0;
  const bool is_segment = name.starts_with(kSegmentPrefix) &&
                          absl::SimpleAtoi(name.substr(kSegmentPrefix.size()), &number) &&
                          name == SegmentName(number);
  return is_segment ? std::optional(number) : std::nullopt;
}

// Huge pages are pinned, mapped and unmapped many times faster, but few machines mount tmpfs with
// them. From Linux 6.1 on, a range that has one small page can be made a huge one on any tmpfs.
// Where that fails, the pool works all the same.
void AskForHugePages(const UniqueFd& file, Extent memory) {
  for (uint64_t at = 0; at < memory.size(); at += kHugePageBytes) {
    if (!Reserve(file, at, kPageBytes).ok() ||
        madvise(memory.data() + at, kHugePageBytes, MADV_COLLAPSE) != 0) {
      return;
    }
  }
}

absl::Status MapAt(const UniqueFd& file, Extent memory) {
  const uint64_t bytes = RoundUp(memory.size(), kHugePageBytes);
  struct stat status{};
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 || fstat(file.get(), &status) != 0) {
    return SystemError("cannot set the size of a segment");
  }
  if (mmap(memory.data(), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) ==
      MAP_FAILED) {
    return SystemError("cannot map a segment");
  }
  (void)madvise(memory.data(), bytes, MADV_DONTDUMP);
  if (status.st_blocks == 0) AskForHugePages(file, memory);
  // Reserving visits every page, which would slow a restart down.
  return std::cmp_less(status.st_blocks * S_BLKSIZE, bytes) ? Reserve(file, 0, bytes)
                                                            : absl::OkStatus();
}

}  // namespace

uint64_t RoomFor(uint64_t pool_bytes) {
  return RoundUp(pool_bytes, kHugePageBytes) + kHugePageBytes;
}

absl::Status Reserve(const UniqueFd& file, uint64_t offset, uint64_t bytes) {
  while (fallocate(file.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) != 0) {
    if (errno != EINTR) return SystemError("cannot take memory in host_pool.path");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<PoolFolder>> PoolFolder::Open(const std::string& path) {
  if (mkdir(path.c_str(), 0700) != 0 && errno != EEXIST) {
    return SystemError("cannot make the folder " + Quote(path));
  }
  UniqueFd descriptor(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!descriptor.valid()) return SystemError("cannot open the folder " + Quote(path));
  if (flock(descriptor.get(), LOCK_EX | LOCK_NB) != 0) {
    return absl::AlreadyExistsError(fmt::format(
        "another kvdepotd has its pool in {}; stop it, or choose another folder", Quote(path)));
  }
  return std::unique_ptr<PoolFolder>(new PoolFolder(path, std::move(descriptor)));
}

absl::Status PoolFolder::Probe(const std::string& path, uint64_t pool_bytes) {
  const std::string folder = access(path.c_str(), F_OK) == 0
                                 ? path
                                 : std::filesystem::path(path + "/..").lexically_normal().string();
  UniqueFd descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!descriptor.valid() || access(folder.c_str(), W_OK | X_OK) != 0) {
    return SystemError(fmt::format("cannot write in {} (make it, and give it to the daemon's user)",
                                   Quote(folder)));
  }
  return PoolFolder(folder, std::move(descriptor)).CheckRoom(RoomFor(pool_bytes));
}

absl::Status PoolFolder::CheckRoom(uint64_t bytes) const {
  struct statfs system{};
  if (fstatfs(folder_.get(), &system) != 0) return SystemError("cannot examine " + Quote(path_));
  if ((system.f_type != TMPFS_MAGIC && system.f_type != HUGETLBFS_MAGIC) ||
      std::cmp_greater(system.f_bsize, kHugePageBytes)) {
    return absl::FailedPreconditionError(
        fmt::format("{} is neither on tmpfs nor on hugetlbfs with pages of 2 MiB; choose a folder "
                    "such as /dev/shm/kvdepot, or use disk.path for a disk",
                    Quote(path_)));
  }
  if (system.f_blocks == 0) return absl::OkStatus();  // It was mounted without a limit.
  uint64_t room = system.f_bavail * system.f_bsize;
  for (const auto& entry : std::filesystem::directory_iterator(path_)) {
    const std::string name = entry.path().filename();
    struct stat file{};
    if ((name == kCatalogName || SegmentNumber(name)) && lstat(entry.path().c_str(), &file) == 0) {
      room += file.st_blocks * S_BLKSIZE;
    }
  }
  if (room >= bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      fmt::format("{} has room for {}, and the pool needs {}; mount it with a larger size, or "
                  "lower host_pool.size",
                  Quote(path_), FormatBytes(room), FormatBytes(bytes)));
}

absl::StatusOr<UniqueFd> PoolFolder::OpenFile(const std::string& name) const {
  UniqueFd file(openat(folder_.get(), name.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW));
  struct stat status{};
  if (!file.valid() || fstat(file.get(), &status) != 0) {
    return absl::DataLossError(MessageOf(SystemError("cannot open " + name)));
  }
  if (S_ISREG(status.st_mode) && status.st_uid == geteuid()) return file;
  return absl::DataLossError(name + " is not a file of the daemon's user");
}

absl::Status PoolFolder::RemoveFile(const std::string& name) const {
  if (unlinkat(folder_.get(), name.c_str(), 0) == 0 || errno == ENOENT) return absl::OkStatus();
  return SystemError(fmt::format("cannot remove {} from {}", name, Quote(path_)));
}

absl::StatusOr<UniqueFd> PoolFolder::ReplaceFile(const std::string& name) const {
  KVD_RETURN_IF_ERROR(RemoveFile(name));
  UniqueFd file(openat(folder_.get(), name.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.valid()) return SystemError(fmt::format("cannot make {} in {}", name, Quote(path_)));
  return file;
}

absl::StatusOr<UniqueFd> PoolFolder::OpenCatalog() const {
  if (faccessat(folder_.get(), kCatalogName, F_OK, 0) != 0) return UniqueFd();
  return OpenFile(kCatalogName);
}

absl::StatusOr<UniqueFd> PoolFolder::ReplaceCatalog() const { return ReplaceFile(kCatalogName); }

absl::Status PoolFolder::MapSegment(uint32_t number, Extent memory) const {
  KVD_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(SegmentName(number)));
  KVD_RETURN_IF_ERROR(MapAt(file, memory));
  // If the segment was longer before, an erasure would not reach the rest of its last huge page.
  const Extent pages(memory.data(), RoundUp(memory.size(), kHugePageBytes));
  std::ranges::fill(pages.subspan(memory.size()), std::byte{0});
  return absl::OkStatus();
}

absl::Status PoolFolder::ReplaceSegment(uint32_t number, Extent memory) const {
  KVD_ASSIGN_OR_RETURN(const UniqueFd file, ReplaceFile(SegmentName(number)));
  return MapAt(file, memory);
}

absl::Status PoolFolder::RemoveSegment(uint32_t number) const {
  return RemoveFile(SegmentName(number));
}

absl::Status PoolFolder::RemoveSegmentsExcept(absl::FunctionRef<bool(uint32_t)> stays) const {
  for (const auto& entry : std::filesystem::directory_iterator(path_)) {
    const std::optional<uint32_t> number = SegmentNumber(entry.path().filename());
    if (number && !stays(*number)) KVD_RETURN_IF_ERROR(RemoveSegment(*number));
  }
  return absl::OkStatus();
}

absl::Status PoolFolder::RenewPage(uint32_t number, Extent memory, uint64_t offset) const {
  KVD_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(SegmentName(number)));
  const Extent page(memory.data() + offset, kHugePageBytes);
  const std::vector<std::byte> contents(page.begin(), page.end());
  if (fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                kHugePageBytes) != 0) {
    return SystemError("cannot renew a page of " + SegmentName(number));
  }
  KVD_RETURN_IF_ERROR(Reserve(file, offset, kHugePageBytes));
  std::ranges::copy(contents, page.begin());
  return absl::OkStatus();
}

absl::Status PoolFolder::Stamp(uint32_t number, int64_t stamp) const {
  const std::array<timespec, 2> times = {{{.tv_nsec = UTIME_OMIT}, {stamp, number}}};
  if (utimensat(folder_.get(), SegmentName(number).c_str(), times.data(), 0) == 0) {
    return absl::OkStatus();
  }
  return SystemError(
      fmt::format("cannot set the time of {} in {}", SegmentName(number), Quote(path_)));
}

absl::Status PoolFolder::CheckSegment(uint32_t number, uint64_t bytes,
                                      std::optional<int64_t> stamp) const {
  const std::string name = SegmentName(number);
  KVD_ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(name));
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || std::cmp_less(status.st_size, bytes)) {
    return absl::DataLossError(name + " has been cut short");
  }
  if (stamp && (status.st_mtim.tv_sec != *stamp || status.st_mtim.tv_nsec != number)) {
    return absl::DataLossError(name + " has been changed or replaced");
  }
  return absl::OkStatus();
}

}  // namespace kvdepot::memory
