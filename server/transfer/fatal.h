#pragma once

#include <spdlog/spdlog.h>
#include <sysexits.h>

#include <cstdlib>

#include "common/status.h"

namespace kvdepot::transfer {

// Only our exit proves to workers that their blocks are safe, and lets a supervisor start anew.
[[noreturn]] inline void ExitAfter(const absl::Status& fatal) {
  spdlog::critical("exiting after a fatal CUDA error: {}", MessageOf(fatal));
  std::_Exit(EX_SOFTWARE);
}

}  // namespace kvdepot::transfer
