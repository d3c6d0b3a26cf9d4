#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <string>

#include "common/unique_fd.h"
#include "server/memory/segment.h"

namespace kvdepot::memory {

// The files of a host pool that outlives the daemon, in a folder on tmpfs or hugetlbfs. The latter
// has no write(), so files are only ever mapped, in whole huge pages. Thread-safe.
//
// What it finds wrong with a file that an earlier daemon left is a DataLossError.
class PoolFolder {
 public:
  // Makes the folder if need be, and locks it until the process ends.
  static absl::StatusOr<std::unique_ptr<PoolFolder>> Open(const std::string& path);
  // Whether a daemon could keep a pool of `pool_bytes` there. Makes and locks nothing.
  static absl::Status Probe(const std::string& path, uint64_t pool_bytes);
  // Fails unless the file system is of a right kind and has room for `bytes`, counting our files.
  absl::Status CheckRoom(uint64_t bytes) const;

  // The file is invalid if there is none.
  absl::StatusOr<UniqueFd> OpenCatalog() const;
  absl::StatusOr<UniqueFd> ReplaceCatalog() const;

  // Both map a segment's file at `memory`, which starts on a huge page and is the caller's to
  // unmap. The first keeps the contents, and the second makes a file of new pages.
  absl::Status MapSegment(uint32_t number, Extent memory) const;
  absl::Status ReplaceSegment(uint32_t number, Extent memory) const;
  absl::Status RemoveSegment(uint32_t number) const;
  absl::Status RemoveSegmentsExcept(absl::FunctionRef<bool(uint32_t)> stays) const;

  // Moves the contents of a mapped huge page into new physical memory. A DMA that a dead daemon
  // had started goes on into the old memory, which is no part of the file any more.
  absl::Status RenewPage(uint32_t number, Extent memory, uint64_t offset) const;

  // A stamp is a time of modification that we have set. Any program that writes to the file
  // changes it, and so does a write fault in our own mapping.
  absl::Status Stamp(uint32_t number, int64_t stamp) const;
  // Checks that the file has at least `bytes`, and the stamp if one is given.
  absl::Status CheckSegment(uint32_t number, uint64_t bytes, std::optional<int64_t> stamp) const;

 private:
  PoolFolder(std::string path, UniqueFd folder)
      : path_(std::move(path)), folder_(std::move(folder)) {}

  absl::Status RemoveFile(const std::string& name) const;
  absl::StatusOr<UniqueFd> OpenFile(const std::string& name) const;
  absl::StatusOr<UniqueFd> ReplaceFile(const std::string& name) const;

  const std::string path_;
  const UniqueFd folder_;
};

// The room that a pool needs at its start, with its catalog.
uint64_t RoomFor(uint64_t pool_bytes);

// Gives a range of a file its memory, so that no later page fault can fail.
absl::Status Reserve(const UniqueFd& file, uint64_t offset, uint64_t bytes);

}  // namespace kvdepot::memory
