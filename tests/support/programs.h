// Runs programs as a user does.

#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "client/harness/process.h"
#include "tests/support/checks.h"

#define SKIP_UNLESS_ROOT() \
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to act as other users or make namespaces"

namespace kvdepot::test {

using Json = nlohmann::json;
using Arguments = std::vector<std::string>;

struct Result {
  int code = -1;
  std::string output;
  std::string errors;
};
inline void PrintTo(const Result& result, std::ostream* out) {
  *out << "exit code " << result.code << "\n" << result.output << result.errors;
}

// Matches a Result with this exit code that has this text on either stream.
MATCHER_P2(Exits, code, text, "") {
  return arg.code == code && (arg.output + arg.errors).find(text) != std::string::npos;
}

Result Finish(harness::Process& process);

// The first argument names one of our programs.
std::unique_ptr<harness::Process> StartProgram(Arguments arguments);
Result RunProgram(Arguments arguments);

// With sh, which gets the arguments as $1 and so on, and finds our programs first.
std::unique_ptr<harness::Process> StartScript(const std::string& script,
                                              const Arguments& arguments = {});
Result RunScript(const std::string& script, const Arguments& arguments = {});

// Of a program that must have succeeded.
Json JsonOf(const Result& result);
std::vector<Json> JsonLines(const std::string& text);

// Without shared memory, which is the workers'.
uint64_t ResidentBytes(pid_t pid);

// Makes ca.crt; tls.crt and client.crt, which it has signed; stranger.crt, which it has not; a .key
// for each; and tcp.token, admin.token, batch.token and cluster.password.
void MakeSecrets(const std::filesystem::path& folder);

}  // namespace kvdepot::test
