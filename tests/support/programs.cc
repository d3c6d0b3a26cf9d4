#include "tests/support/programs.h"

#include <fstream>
#include <sstream>

namespace kvdepot::test {

Result Finish(harness::Process& process) {
  return {process.Wait(absl::Minutes(2)).value_or(-1), process.output(), process.errors()};
}

std::unique_ptr<harness::Process> StartProgram(Arguments arguments) {
  arguments[0] = harness::ProgramPath(arguments[0]);
  return Must(harness::Process::Start(arguments));
}

Result RunProgram(Arguments arguments) { return Finish(*StartProgram(std::move(arguments))); }

std::unique_ptr<harness::Process> StartScript(const std::string& script,
                                              const Arguments& arguments) {
  Arguments all = {"/bin/sh", "-ec", "PATH=$0:$PATH\n" + script, harness::ProgramPath("")};
  all.insert(all.end(), arguments.begin(), arguments.end());
  return Must(harness::Process::Start(all));
}

Result RunScript(const std::string& script, const Arguments& arguments) {
  return Finish(*StartScript(script, arguments));
}

Json JsonOf(const Result& result) {
  EXPECT_EQ(result.code, 0) << result.errors << result.output;
  return Json::parse(result.output);
}

std::vector<Json> JsonLines(const std::string& text) {
  std::vector<Json> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(Json::parse(line));
  return lines;
}

uint64_t ResidentBytes(pid_t pid) {
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  uint64_t bytes = 0;
  for (std::string word; status >> word;) {
    if (uint64_t kib = 0; (word == "RssAnon:" || word == "RssFile:") && status >> kib)
      bytes += kib * 1024;
  }
  return bytes;
}

void MakeSecrets(const std::filesystem::path& folder) {
  const Result result = RunScript(R"(
    cd "$1"
    make() {
      name=$1
      shift
      openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
        -subj "/CN=$name" -addext subjectAltName=IP:127.0.0.1 -keyout $name.key -out $name.crt "$@"
    }
    make ca
    make stranger
    make tls -CA ca.crt -CAkey ca.key
    make client -CA ca.crt -CAkey ca.key
    for file in tcp.token admin.token batch.token cluster.password; do openssl rand -hex 16 >$file; done
  )",
                                  {folder});
  if (result.code != 0) throw std::runtime_error(result.errors);
}

}  // namespace kvdepot::test
