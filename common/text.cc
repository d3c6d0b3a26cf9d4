#include "common/text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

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
  std::string rest = absl::StrReplaceAll(std::string(text), {{" ", ""},
                                                             {"weeks", "w"},
                                                             {"week", "w"},
                                                             {"days", "d"},
                                                             {"day", "d"},
                                                             {"hours", "h"},
                                                             {"hour", "h"},
                                                             {"minutes", "m"},
                                                             {"minute", "m"},
                                                             {"min", "m"},
                                                             {"seconds", "s"},
                                                             {"second", "s"},
                                                             {"sec", "s"}});
  // Abseil knows no unit above the hour.
  absl::Duration long_part;
  for (const auto& [unit, days] : {std::pair('w', 7), std::pair('d', 1)}) {
    const size_t end = rest.find(unit);
    if (absl::Duration hours; end != rest.npos && rest.find_first_not_of("0123456789.") == end &&
                              absl::ParseDuration(rest.substr(0, end) + "h", &hours)) {
      long_part += hours * 24 * days;
      rest = end + 1 < rest.size() ? rest.substr(end + 1) : "0";
    }
  }
  absl::Duration duration;
  const bool is_valid = absl::ParseDuration(rest, &duration) && duration >= absl::ZeroDuration();
  duration += long_part;
  if (!is_valid || duration == absl::ZeroDuration() || duration == absl::InfiniteDuration()) {
    return InvalidArgument("{} is not a duration; write it like 250ms, 30s, 5m or 7d", Quote(text));
  }
  return duration;
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<std::vector<size_t>> table(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& least = table[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      least = std::min({table[i - 1][j] + 1, table[i][j - 1] + 1,
                        table[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        least = std::min(least, table[i - 2][j - 2] + 1);
    }
  }
  return table.back().back();
}

std::optional<Nearest> FindNearest(std::string_view typed, std::span<const std::string> names) {
  if (names.empty()) return std::nullopt;
  const auto plain = [](std::string_view text) {
    return absl::AsciiStrToLower(std::string(text.substr(0, 200)));
  };
  const std::string meant = plain(typed);
  const auto distance = [&](const std::string& name) {
    const size_t edits = EditDistance(meant, plain(name));
    return meant.size() >= 4 && plain(name).find(meant) != std::string::npos
               ? std::min<size_t>(edits, 1)
               : edits;
  };
  const std::string& nearest = *std::ranges::min_element(names, {}, distance);
  return Nearest{nearest, distance(nearest) <= std::min<size_t>((meant.size() + 1) / 3, 2)};
}

}  // namespace kvdepot
