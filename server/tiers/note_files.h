// A note, as Tier::ReadNote explains it, in a folder of a disk tier or of a surviving pool.

#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <optional>
#include <string>

namespace kvdepot::tiers {

// Unset if there is none. The text may have gained spaces at its end.
absl::StatusOr<std::optional<std::string>> ReadNoteIn(const std::filesystem::path& folder,
                                                      const std::string& name);
// All at once, and for good.
absl::Status WriteNoteIn(const std::filesystem::path& folder, const std::string& name,
                         std::string text);

}  // namespace kvdepot::tiers
