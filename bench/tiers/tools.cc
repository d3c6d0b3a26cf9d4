#include "bench/tiers/tools.h"

#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <cstdlib>

#include "client/harness/process.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::bench {

absl::StatusOr<std::string> FindTool(const std::vector<std::string>& names,
                                     const std::string& package) {
  const char* const path = std::getenv("PATH");  // NOLINT(concurrency-mt-unsafe): nobody sets it.
  const std::vector<std::string> folders = absl::StrSplit(path ? path : "", ':', absl::SkipEmpty());
  for (const std::string& name : names) {
    for (const std::string& folder : folders) {
      const std::string program = std::filesystem::absolute(folder) / name;
      if (access(program.c_str(), X_OK) == 0) return program;
    }
  }
  return absl::NotFoundError(fmt::format("{} is not on the PATH; install the package {}",
                                         fmt::join(names, " or "), package));
}

absl::StatusOr<std::string> RunTool(const std::vector<std::string>& arguments) {
  KVD_ASSIGN_OR_RETURN(const auto process, harness::Process::Start(arguments));
  if (process->Wait(absl::Hours(1)) == 0) return process->output();
  return absl::InternalError(fmt::format(
      "{} failed: {}", Quote(fmt::to_string(fmt::join(arguments, " "))), Quote(process->errors())));
}

ScratchFolder::ScratchFolder(const std::filesystem::path& parent) {
  std::string name = parent / "kvdepot-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw std::runtime_error(
        MessageOf(SystemError("cannot make a folder in " + Quote(parent.string()))));
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace kvdepot::bench
