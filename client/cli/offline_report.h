#pragma once

#include <absl/status/statusor.h>
#include <google/protobuf/message.h>

#include <string>
#include <vector>

namespace kvdepot::cli {

// Has the kvdepotd beside this program read its settings as it would at start, with these
// arguments, and report without serving. `name` is "settings" or "diagnosis". Returns its remarks.
absl::StatusOr<std::string> GetOfflineReport(const std::string& name,
                                             std::vector<std::string> arguments,
                                             google::protobuf::Message& report);

}  // namespace kvdepot::cli
