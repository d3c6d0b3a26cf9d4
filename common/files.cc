#include "common/files.h"

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <fstream>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot {

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  constexpr size_t kLargest = 256 * kKiB;
  std::ifstream file(path, std::ios::binary);
  std::string text(kLargest + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad()) {
    return absl::InvalidArgumentError(SystemError("cannot read " + Quote(path)).message());
  }
  text.resize(file.gcount());
  if (text.size() <= kLargest) return text;
  return InvalidArgument("{} is larger than {}; it cannot be the right file", Quote(path),
                         FormatBytes(kLargest));
}

absl::StatusOr<std::string> ReadSecretFile(const std::string& path) {
  KVD_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
  std::string secret(absl::StripAsciiWhitespace(absl::StripPrefix(text, "\xEF\xBB\xBF")));
  if (!secret.empty() && std::ranges::all_of(secret, absl::ascii_isprint)) return secret;
  return InvalidArgument("{} must hold the secret alone, as one line of ASCII", Quote(path));
}

std::filesystem::path NearestExisting(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::path nearest = std::filesystem::absolute(path, error);
  while (!std::filesystem::exists(nearest, error) && nearest.has_relative_path()) {
    nearest = nearest.parent_path();
  }
  return nearest;
}

}  // namespace kvdepot
