// What the command-line programs share.

#pragma once

#include <absl/status/status.h>
#include <absl/synchronization/mutex.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>
#include <iostream>
#include <optional>
#include <span>

namespace kvdepot {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;  // Bad arguments or settings.
inline constexpr int kExitNoDaemon = 3;
inline constexpr int kExitNotAllowed = 4;

// Returns an exit code if the program should go no further.
inline std::optional<int> ParseArguments(CLI::App& app, int argc, char** argv) {
  try {
    app.parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kExitUsage;
  }
}

// Prints the error, if there is one, and returns the exit code.
inline int Report(const CLI::App& app, const absl::Status& status, int code = kExitFailure) {
  if (status.ok()) return 0;
  std::cerr << app.get_name() << ": " << status.message() << '\n';
  return code;
}

// A subcommand, and what it does once the arguments have been parsed.
struct Command {
  CLI::App* app;
  std::function<absl::Status()> run;
};

// Runs the one command that the arguments name, and returns the exit code.
inline int RunCommand(CLI::App& app, std::span<const Command> commands, int argc, char** argv) {
  app.require_subcommand(1);
  if (const std::optional<int> code = ParseArguments(app, argc, argv)) return *code;
  const absl::Status status =
      std::ranges::find_if(commands, &CLI::App::parsed, &Command::app)->run();
  if (absl::IsInvalidArgument(status)) return Report(app, status, kExitUsage);
  if (absl::IsUnavailable(status)) return Report(app, status, kExitNoDaemon);
  const bool refused = absl::IsPermissionDenied(status) || absl::IsUnauthenticated(status);
  return Report(app, status, refused ? kExitNotAllowed : kExitFailure);
}

inline int RunProgram(int (*body)(int, char**), int argc, char** argv) noexcept {
  // Debian's Abseil would otherwise record a stack trace for every nested lock, gRPC's too.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  try {
    return body(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << argv[0] << ": " << error.what() << '\n';
    return kExitFailure;
  }
}

}  // namespace kvdepot
