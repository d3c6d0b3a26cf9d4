// The fuzz targets. None opens a path or an address that it has found in its input.

#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <cstdlib>
#include <iostream>
#include <string>
#include <string_view>
#include <vector>

// Aborts, which libFuzzer takes as a finding.
#define KVD_REQUIRE(...) ::kvdepot::fuzz::Require((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)

namespace google::protobuf {
class Message;
}

namespace kvdepot::fuzz {

struct Target {
  std::string_view name;
  // Aborts if a property fails. Returns whether the input went all the way, as each seed must.
  bool (*run)(std::string_view input);
  std::vector<std::string> (*seeds)();
  // Set if an input is one byte, and then a message of the type that this gives for the byte.
  const google::protobuf::Message& (*message_type)(uint8_t first) = nullptr;
};

Target AttachTarget();
Target CodecTarget();
Target DescriptorsTarget();
Target DiskTarget();
Target NotesTarget();
Target PoolTarget();
Target ResizeTarget();
Target SettingsTarget();
Target TraceTarget();
Target TransferTarget();
Target ValueTarget();

inline std::array<Target, 11> AllTargets() {
  return {AttachTarget(), CodecTarget(),    DescriptorsTarget(), DiskTarget(),
          NotesTarget(),  PoolTarget(),     ResizeTarget(),      SettingsTarget(),
          TraceTarget(),  TransferTarget(), ValueTarget()};
}

inline void Require(bool holds, std::string_view what, const char* file, int line) {
  if (holds) return;
  std::cerr << file << ':' << line << ": this does not hold: " << what << '\n';
  std::abort();
}

inline void Require(const absl::Status& status, const char* what, const char* file, int line) {
  if (!status.ok()) Require(false, what + (": " + status.ToString()), file, line);
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  KVD_REQUIRE(result.status());
  return *std::move(result);
}

// Takes bytes off the front of an input, and zeros once it has ended.
inline uint8_t TakeByte(std::string_view& input) {
  if (input.empty()) return 0;
  const char first = input.front();
  input.remove_prefix(1);
  return first;
}

inline std::string_view TakeBytes(std::string_view& input, size_t most) {
  const std::string_view taken = input.substr(0, most);
  input.remove_prefix(taken.size());
  return taken;
}

}  // namespace kvdepot::fuzz
