#include "client/cli/progress.h"

#include <fmt/format.h>

#include "client/cli/output.h"

namespace kvdepot::cli {
namespace {

constexpr const char* kClearLine = "\r\x1b[K";

}  // namespace

ProgressLine::~ProgressLine() {
  if (in_place_) fmt::print(stderr, "{}", kClearLine);
}

void ProgressLine::Show(const v1::Progress& progress) {
  const std::string text =
      progress.waiting_for() > 0
          ? fmt::format("{}: waiting for {} leases and transfers", doing_,
                        Number(progress.waiting_for()))
          : fmt::format("{}: {} of {} objects", doing_, Number(progress.objects()),
                        Number(progress.total_objects()));
  if (in_place_) {
    fmt::print(stderr, "{}{}", kClearLine, text);
  } else if (const auto now = std::chrono::steady_clock::now(); now >= next_line_) {
    next_line_ = now + std::chrono::seconds(1);
    fmt::print(stderr, "{}\n", text);
  }
}

}  // namespace kvdepot::cli
