// Shorthand for making and passing on absl::Status. A message names the cause and the fix.

#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <fmt/format.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#define KVD_RETURN_IF_ERROR(expression)                             \
  do {                                                              \
    if (absl::Status kvd_status = (expression); !kvd_status.ok()) { \
      return kvd_status;                                            \
    }                                                               \
  } while (false)

#define KVD_JOIN_TOKENS(a, b) a##b
#define KVD_JOIN(a, b) KVD_JOIN_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define KVD_ASSIGN_OR_RETURN(target, ...)              \
  auto KVD_JOIN(kvd_result, __LINE__) = (__VA_ARGS__); \
  if (!KVD_JOIN(kvd_result, __LINE__).ok()) {          \
    return KVD_JOIN(kvd_result, __LINE__).status();    \
  }                                                    \
  target = *std::move(KVD_JOIN(kvd_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace kvdepot {

template <typename... Args>
absl::Status InvalidArgument(fmt::format_string<Args...> format, Args&&... args) {
  return absl::InvalidArgumentError(fmt::format(format, std::forward<Args>(args)...));
}

inline std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

// The same error, with the place where it arose in front.
inline absl::Status Within(const std::string& place, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), place + ": " + MessageOf(status)};
}

// The failure of the last system call.
inline absl::Status SystemError(const std::string& action) {
  const int error = errno;
  return {absl::ErrnoToStatusCode(error), action + ": " + std::generic_category().message(error)};
}

}  // namespace kvdepot
