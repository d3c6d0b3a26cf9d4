#include "client/cli/offline_report.h"

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include "client/harness/process.h"
#include "common/program.h"
#include "common/status.h"

namespace kvdepot::cli {

absl::StatusOr<std::string> GetOfflineReport(const std::string& name,
                                             std::vector<std::string> arguments,
                                             google::protobuf::Message& report) {
  arguments.insert(arguments.begin(), {harness::ProgramPath("kvdepotd"), "--report", name});
  KVD_ASSIGN_OR_RETURN(const auto process,
                       harness::Process::Start(arguments, harness::Process::Input::kOurs));
  const std::optional<int> code = process->Wait(absl::InfiniteDuration());
  const std::string errors = process->errors();
  std::string remarks(absl::StripPrefix(absl::StripAsciiWhitespace(errors), "kvdepotd: "));
  if (code == kExitUsage) return absl::InvalidArgumentError(remarks);
  if (code != 0 || !report.ParseFromString(process->output())) {
    return absl::InternalError("kvdepotd failed: " + remarks);
  }
  return remarks;
}

}  // namespace kvdepot::cli
