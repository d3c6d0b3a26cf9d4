#pragma once

#include <string>

#include "common/program.h"

namespace kvdepot::cli {

// Options that every command takes.
struct Common {
  std::string socket;
  bool json = false;
};

Command AddStatus(CLI::App& parent, const Common& common);
Command AddDemo(CLI::App& parent, const Common& common);
Command AddDemoWorker(CLI::App& parent, const Common& common);

}  // namespace kvdepot::cli
