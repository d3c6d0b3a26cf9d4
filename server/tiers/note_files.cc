#include "server/tiers/note_files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#include <algorithm>

#include "common/status.h"
#include "common/text.h"
#include "server/tiers/disk/files.h"

namespace kvdepot::tiers {
namespace {

// hugetlbfs takes only whole pages, and only through a mapping.
absl::Status ReplaceHugePageFile(const std::filesystem::path& path, std::string text, size_t page) {
  text.resize((text.size() / page + 1) * page, ' ');
  const std::string draft = path.string() + ".new";
  KVD_ASSIGN_OR_RETURN(const UniqueFd file, disk::OpenFile(draft, O_RDWR | O_CREAT | O_TRUNC));
  void* const memory =
      mmap(nullptr, text.size(), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return SystemError("cannot get a huge page for " + Quote(draft));
  std::ranges::copy(text, static_cast<char*>(memory));
  munmap(memory, text.size());
  if (rename(draft.c_str(), path.c_str()) == 0) return absl::OkStatus();
  return SystemError("cannot replace " + Quote(path.string()));
}

}  // namespace

absl::StatusOr<std::optional<std::string>> ReadNoteIn(const std::filesystem::path& folder,
                                                      const std::string& name) {
  const std::filesystem::path path = folder / ("kvdepot." + name);
  const absl::StatusOr<UniqueFd> file = disk::OpenFile(path, O_RDONLY);
  if (absl::IsNotFound(file.status())) return std::nullopt;
  KVD_RETURN_IF_ERROR(file.status());
  std::string text(std::max<off_t>(lseek(file->get(), 0, SEEK_END), 0), '\0');
  KVD_RETURN_IF_ERROR(Within(Quote(path.string()),
                             disk::ReadAt(*file, 0, std::as_writable_bytes(std::span(text)))));
  return text;
}

absl::Status WriteNoteIn(const std::filesystem::path& folder, const std::string& name,
                         std::string text) {
  const std::filesystem::path path = folder / ("kvdepot." + name);
  if (struct statfs system{};
      statfs(folder.c_str(), &system) == 0 && system.f_type == HUGETLBFS_MAGIC) {
    return ReplaceHugePageFile(path, std::move(text), system.f_bsize);
  }
  return disk::ReplaceFile(path, std::as_bytes(std::span(text)));
}

}  // namespace kvdepot::tiers
