// kvdepot: the operator's command.

#include "client/cli/commands.h"
#include "common/program.h"
#include "common/sockets.h"

namespace kvdepot::cli {
namespace {

int Main(int argc, char** argv) {
  CLI::App app("Inspects and tries out kvdepot, the KV-cache offload daemon.", "kvdepot");
  Common common{.socket = DefaultSocketPath()};
  app.add_option("--socket", common.socket, "The daemon's socket (default " + common.socket + ")")
      ->type_name("PATH");
  app.add_flag("--json", common.json, "Print one JSON object");
  app.set_version_flag("--version", KVDEPOT_VERSION);
  app.fallthrough();

  const std::array commands = {AddStatus(app, common), AddDemo(app, common),
                               AddDemoWorker(app, common)};
  app.footer(
      "Examples:\n"
      "  kvdepot demo\n"
      "  kvdepot status --socket /run/kvdepot/kvdepot.sock --json\n\n"
      "Exit codes: 0 done, 1 failed, 2 bad arguments, 3 no daemon.");
  return RunCommand(app, commands, argc, argv);
}

}  // namespace
}  // namespace kvdepot::cli

int main(int argc, char** argv) { return kvdepot::RunProgram(kvdepot::cli::Main, argc, argv); }
