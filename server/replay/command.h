#pragma once

#include <absl/status/status.h>

#include <CLI/CLI.hpp>
#include <functional>

namespace kvdepot::replay {

inline constexpr const char* kSummary =
    "Replay a trace of requests through the daemon's cache, to size a pool";

// Gives the `replay` command of `kvdepot` or `kvdepot-bench` its options. Returns what it does.
std::function<absl::Status(bool json)> AddOptions(CLI::App& command);

}  // namespace kvdepot::replay
