// Sizes, durations and untrusted text, as people read and write them.

#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <cstdint>
#include <optional>
#include <span>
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

// Reads a positive duration such as "30s", "250 ms", "1m30s", "7d" or "2 weeks".
absl::StatusOr<absl::Duration> ParseDuration(std::string_view text);

// How many letters must be added, dropped, changed or swapped to get from one to the other.
size_t EditDistance(std::string_view a, std::string_view b);

// The name that is most like `typed`, whatever their case; unset if there are none. A part of a
// name, such as the end of a path, counts as close to it.
struct Nearest {
  std::string name;
  bool is_close = false;  // Whether it is likely to be the one that was meant.
};
std::optional<Nearest> FindNearest(std::string_view typed, std::span<const std::string> names);

}  // namespace kvdepot
