// Plain calls on files, with errors that name the file.

#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <span>
#include <vector>

#include "common/unique_fd.h"

namespace kvdepot::tiers::disk {

// Follows no link, and makes files for their owner alone.
absl::StatusOr<UniqueFd> OpenFile(const std::filesystem::path& path, int flags);

// At most the first `most_bytes`.
absl::StatusOr<std::vector<std::byte>> ReadFile(const std::filesystem::path& path,
                                                size_t most_bytes);

// All at once, and for good.
absl::Status ReplaceFile(const std::filesystem::path& path, std::span<const std::byte> bytes);

// For good. The file need not exist.
absl::Status RemoveFile(const std::filesystem::path& path);

// Makes a new file of this size, with its space reserved where the file system can do that.
absl::StatusOr<UniqueFd> MakeFile(const std::filesystem::path& path, uint64_t bytes);

// Reserves space for so many bytes where the file system can do that. The file's size stays.
absl::Status Reserve(const UniqueFd& file, uint64_t bytes);

// Fails if the file ends too soon.
absl::Status ReadAt(const UniqueFd& file, uint64_t offset, std::span<std::byte> bytes);
absl::Status WriteAt(const UniqueFd& file, uint64_t offset, std::span<const std::byte> bytes);

// Whether the file still has a name, and this size.
bool IsIntact(const UniqueFd& file, uint64_t bytes);

// Makes the file bypass the page cache, if it can.
bool UseDirectIo(const UniqueFd& file);

}  // namespace kvdepot::tiers::disk
