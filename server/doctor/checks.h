// Checks of the machine, as this process sees it. None creates a CUDA context or changes anything.

#pragma once

#include <string>
#include <vector>

#include "server/config/settings.h"

namespace kvdepot::doctor {

struct Finding {
  enum class Result { kOk, kWarning, kFailed };

  std::string check;
  Result result = Result::kOk;
  std::string detail;
  std::string fix;
};

std::vector<Finding> Examine(const config::Settings& settings);

}  // namespace kvdepot::doctor
