#include "common/text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <optional>

#include "common/status.h"

namespace kvdepot {
namespace {

std::optional<double> UnitBytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t prefix = std::string_view("kmgt").find(unit.front());
  if (prefix == std::string_view::npos) return std::nullopt;
  const std::string_view rest = unit.substr(1);
  if (rest == "b") return std::pow(1000, prefix + 1);
  if (rest.empty() || rest == "i" || rest == "ib") return std::pow(1024, prefix + 1);
  return std::nullopt;
}

}  // namespace

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  return fmt::format("{:?}{}", text.substr(0, kLongest), text.size() > kLongest ? "..." : "");
}

std::string Printable(std::string_view text) {
  std::string quoted = Quote(text);
  return quoted == fmt::format("\"{}\"", text) ? std::string(text) : quoted;
}

std::string FormatBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, value == std::floor(value) ? 0 : 1, kUnits.at(unit));
}

absl::StatusOr<uint64_t> ParseBytes(std::string_view text) {
  constexpr double kLargest = 0x1p60;
  std::string lower = absl::AsciiStrToLower(std::string(text));
  absl::StripAsciiWhitespace(&lower);
  const size_t number_end = std::min(lower.find_first_not_of("0123456789. "), lower.size());
  const std::optional<double> unit = UnitBytes(std::string_view(lower).substr(number_end));
  double number = 0;
  if (!unit || !absl::SimpleAtod(lower.substr(0, number_end), &number) ||
      number * *unit > kLargest) {
    return InvalidArgument("{} is not a size; write it like 512MiB, 64GiB or 1.5TB", Quote(text));
  }
  return static_cast<uint64_t>(number * *unit);
}

absl::StatusOr<absl::Duration> ParseDuration(std::string_view text) {
  absl::Duration duration;
  if (!absl::ParseDuration(absl::StrReplaceAll(std::string(text), {{" ", ""}}), &duration) ||
      duration <= absl::ZeroDuration() || duration == absl::InfiniteDuration()) {
    return InvalidArgument("{} is not a duration; write it like 250ms, 30s or 5m", Quote(text));
  }
  return duration;
}

}  // namespace kvdepot
