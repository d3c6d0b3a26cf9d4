#pragma once

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/unique_fd.h"

namespace kvdepot::harness {

// The path of one of kvdepot's programs, which lie in one folder.
std::string ProgramPath(const std::string& name);

// A child process, with its output kept. It is killed when this is destroyed, or when the thread
// that started it ends.
class Process {
 public:
  enum class Input { kNone, kOurs };
  struct Usage {
    uint64_t private_bytes = 0;  // Resident, and neither a file's nor shared.
    uint64_t peak_bytes = 0;     // The most that has been resident, of any kind.
    uint64_t data_bytes = 0;     // What RLIMIT_DATA limits.
    uint64_t descriptors = 0;
    double processor_seconds = 0;
  };

  static absl::StatusOr<std::unique_ptr<Process>> Start(const std::vector<std::string>& arguments,
                                                        Input input = Input::kNone);
  ~Process();

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;

  // Its exit code, or 128 plus the signal that ended it. Unset if it is still running.
  std::optional<int> Wait(absl::Duration timeout);

  // Zeros once it has ended.
  Usage usage() const;

  // What it has written so far.
  std::string output() const;
  std::string errors() const;

 private:
  Process() = default;

  pid_t pid_ = 0;
  std::optional<int> exit_code_;
  UniqueFd output_;
  UniqueFd errors_;
};

}  // namespace kvdepot::harness
