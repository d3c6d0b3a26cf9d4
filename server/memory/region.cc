#include "server/memory/region.h"

#include <absl/base/dynamic_annotations.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/status.h"

namespace kvdepot::memory {

std::string GpuOf(const Export& exported) {
  if (const auto* ipc = std::get_if<IpcExport>(&exported)) return ipc->gpu_uuid;
  if (const auto* vmm = std::get_if<VmmExport>(&exported)) return vmm->gpu_uuid;
  return "";
}

absl::StatusOr<std::byte*> Region::Resolve(uint64_t offset, uint64_t length) const {
  if (offset > bytes || length > bytes - offset) {
    return absl::OutOfRangeError(
        fmt::format("{} bytes at offset {} overrun their region of {} bytes; check the offset, "
                    "sizes and strides",
                    length, offset, bytes));
  }
  return start.get() + offset;
}

absl::StatusOr<Region> MapMemfd(const MemfdExport& exported) {
  const int fd = exported.descriptor;
  (void)fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);  // Fails if the worker has closed the set of seals.
  if (const int seals = fcntl(fd, F_GET_SEALS); seals < 0 || (seals & F_SEAL_SHRINK) == 0) {
    return InvalidArgument(
        "the memfd cannot be sealed against shrinking; make it with "
        "memfd_create(name, MFD_ALLOW_SEALING)");
  }
  struct statfs file_system{};
  struct stat file{};
  if (fstatfs(fd, &file_system) != 0 || fstat(fd, &file) != 0) {
    return SystemError("cannot inspect the memfd");
  }
  if (file_system.f_type == HUGETLBFS_MAGIC) {  // A hole punched in it can fault on access.
    return InvalidArgument("the memfd was made with MFD_HUGETLB; use a plain memfd");
  }
  if (file.st_size == 0) return InvalidArgument("the memfd is empty; size it with ftruncate");

  const auto bytes = static_cast<size_t>(file.st_size);
  void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (start == MAP_FAILED) return SystemError("cannot map the memfd for writing");
  // Another process orders the copies of these bytes. It may also have a load overwrite what a
  // revoked store still reads, and that store then publishes nothing.
  ABSL_ANNOTATE_BENIGN_RACE_SIZED(start, bytes, "a worker's memory");
  return Region{.start = {static_cast<std::byte*>(start), [bytes](void* at) { munmap(at, bytes); }},
                .bytes = bytes};
}

}  // namespace kvdepot::memory
