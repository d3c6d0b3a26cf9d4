#pragma once

#include "common/program.h"

namespace kvdepot::bench {

Command AddTransfer(CLI::App& parent);
Command AddKernels(CLI::App& parent);
Command AddReplay(CLI::App& parent);

}  // namespace kvdepot::bench
