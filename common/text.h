// Sizes, durations and untrusted text, as people read and write them.

#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace kvdepot {

// Puts someone else's text in quotes, shortened, with whatever a terminal might obey escaped.
std::string Quote(std::string_view text);

// The same, but text that is plain and short stays as it is.
std::string Printable(std::string_view text);

// "1.5 GiB".
std::string FormatBytes(uint64_t bytes);

// Reads "64GiB", "64 Gi" and "1.5g" in powers of 1024, "64 GB" in powers of 1000, and a bare
// number as bytes. Case does not matter.
absl::StatusOr<uint64_t> ParseBytes(std::string_view text);

// Reads a positive duration such as "30s", "250 ms" or "1m30s".
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);

}  // namespace kvdepot
