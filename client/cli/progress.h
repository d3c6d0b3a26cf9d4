#pragma once

#include <chrono>

#include "client/cpp/admin.h"

namespace kvdepot::cli {

// Shows a long call's progress on standard error: in place on a terminal, else a line a second.
class ProgressLine {
 public:
  explicit ProgressLine(std::string doing) : doing_(std::move(doing)) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  void Show(const v1::Progress& progress);

 private:
  const std::string doing_;
  const bool in_place_ = isatty(STDERR_FILENO) != 0;
  std::chrono::steady_clock::time_point next_line_ =
      std::chrono::steady_clock::now() + std::chrono::milliseconds(250);
};

// Makes a long call, and returns its totals.
template <typename Request>
absl::StatusOr<v1::Progress> CallWithProgress(
    const client::Admin& admin, client::Admin::Streaming<Request, v1::Progress> method,
    const Request& request, std::string doing,
    std::optional<std::chrono::milliseconds> timeout = std::nullopt) {
  ProgressLine line(std::move(doing));
  v1::Progress last;
  const auto receive = [&](const v1::Progress& progress) {
    line.Show(last = progress);
    return true;
  };
  const absl::Status status = admin.Stream(method, request, receive, timeout);
  if (!status.ok()) return status;
  return last;
}

}  // namespace kvdepot::cli
