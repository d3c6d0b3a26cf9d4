// The files and folders that people name in settings and flags.

#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>

namespace kvdepot {

// Fails for a file that is too large to hold settings or a certificate.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

// One line of printable ASCII, without what an editor may have put around it.
absl::StatusOr<std::string> ReadSecretFile(const std::string& path);

// The path itself, or the folder in which it would be made.
std::filesystem::path NearestExisting(const std::filesystem::path& path);

}  // namespace kvdepot
