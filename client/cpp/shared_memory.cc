#include "kvdepot/shared_memory.h"

#include <sys/mman.h>

#include "common/status.h"
#include "common/text.h"
#include "common/unique_fd.h"

namespace kvdepot {

struct SharedMemory::Mapping {
  ~Mapping() {
    if (!bytes.empty()) munmap(bytes.data(), bytes.size());
  }

  UniqueFd file{memfd_create("kvdepot", MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  std::span<std::byte> bytes;
};

absl::StatusOr<SharedMemory> SharedMemory::Create(size_t bytes) {
  const auto mapping = std::make_shared<Mapping>();
  const int fd = mapping->file.get();
  void* start = MAP_FAILED;
  if (fd >= 0 && ftruncate(fd, static_cast<off_t>(bytes)) == 0) {
    start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  }
  if (start == MAP_FAILED) {
    return SystemError(fmt::format("cannot make {} of shared memory", FormatBytes(bytes)));
  }
  mapping->bytes = {static_cast<std::byte*>(start), bytes};
  return SharedMemory(mapping);
}

std::span<std::byte> SharedMemory::bytes() const { return mapping_->bytes; }

int SharedMemory::descriptor() const { return mapping_->file.get(); }

}  // namespace kvdepot
