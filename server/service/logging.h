#pragma once

#include <chrono>
#include <set>
#include <string>

#include "server/config/settings.h"

namespace kvdepot::service {

// Sends the log, gRPC's too, to standard error.
void StartLogging(config::LogLevel level, config::LogFormat format);

// Levels go by their names in the settings.
std::string GetLogLevel();
absl::Status SetLogLevel(const std::string& level);

// Keeps a client that tries again and again from filling the log. Not thread-safe.
class RepeatFilter {
 public:
  // True for each text once a minute, and for only so many texts.
  bool IsNews(const std::string& text);

 private:
  std::chrono::steady_clock::time_point minute_end_;
  std::set<std::string> seen_;
};

}  // namespace kvdepot::service
