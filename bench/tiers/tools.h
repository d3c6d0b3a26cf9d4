// Other people's programs, and a place for their files.

#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <string>
#include <vector>

namespace kvdepot::bench {

// The first of these programs that is on the PATH. The error names the package to install.
absl::StatusOr<std::string> FindTool(const std::vector<std::string>& names,
                                     const std::string& package);

// Runs a program to its end, and returns its output.
absl::StatusOr<std::string> RunTool(const std::vector<std::string>& arguments);

// A new folder, which goes with all that is in it on destruction.
class ScratchFolder {
 public:
  explicit ScratchFolder(
      const std::filesystem::path& parent = std::filesystem::temp_directory_path());
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace kvdepot::bench
