#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "client/harness/process.h"
#include "kvdepot/v1/admin.pb.h"

namespace kvdepot::harness {

// A kvdepotd of one's own, with its socket and settings in a temporary folder.
class PrivateDaemon {
 public:
  // Prepares the folder; `settings` is YAML.
  static absl::StatusOr<std::unique_ptr<PrivateDaemon>> Create(const std::string& settings);
  ~PrivateDaemon();

  // Starts the daemon, having killed any earlier one.
  absl::Status Launch();
  // The same, and waits until its whole host pool is ready.
  absl::Status Start();
  // Waits until the whole host pool is pinned. Requires that a GPU is in use.
  absl::Status AwaitPinned() const;

  absl::StatusOr<v1::GetStatusResponse> GetStatus() const;

  const std::filesystem::path& folder() const { return folder_; }
  std::string socket() const { return folder_ / "kvdepot.sock"; }
  // Requires that it has been launched.
  Process& process() { return *process_; }

 private:
  explicit PrivateDaemon(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path folder_;
  std::unique_ptr<Process> process_;
};

}  // namespace kvdepot::harness
