// Assertions on absl::Status, and waiting for what another process does.

#pragma once

#include <absl/status/statusor.h>
#include <absl/time/clock.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <source_location>
#include <stdexcept>
#include <string>

#define EXPECT_OK(status) EXPECT_EQ((status), absl::OkStatus())
#define ASSERT_OK(status) ASSERT_EQ((status), absl::OkStatus())

namespace kvdepot::test {

using absl::StatusCode;

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches an error with this code whose message has this text.
MATCHER_P2(FailsWith, code, text, "") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && std::string(status.message()).find(text) != std::string::npos;
}

// For set-up, in helpers too: an error ends the test.
inline void Must(const absl::Status& status,
                 const std::source_location& where = std::source_location::current()) {
  if (status.ok()) return;
  throw std::runtime_error(std::string(where.file_name()) + ":" + std::to_string(where.line()) +
                           ": " + status.ToString());
}
template <typename T>
T Must(absl::StatusOr<T> result,
       const std::source_location& where = std::source_location::current()) {
  Must(result.status(), where);
  return *std::move(result);
}

// Whether `holds` becomes true in time. The default is no promise, only a guard against hanging.
template <typename Condition>
bool Eventually(Condition holds, absl::Duration within = absl::Seconds(20)) {
  for (const absl::Time deadline = absl::Now() + within; !holds();
       absl::SleepFor(absl::Milliseconds(2))) {
    if (absl::Now() > deadline) return false;
  }
  return true;
}

}  // namespace kvdepot::test
