// kvdepot-bench: measures kvdepot beside the hardware's limit, in one run.

#include "bench/commands.h"
#include "server/replay/command.h"

namespace kvdepot::bench {
namespace {

Command AddReplay(CLI::App& parent) {
  CLI::App* const app = parent.add_subcommand("replay", replay::kSummary);
  return {app, std::bind_front(replay::AddOptions(*app), /*json=*/false)};
}

int Main(int argc, char** argv) {
  CLI::App app("Measures kvdepot beside the hardware's limit, and checks every byte.",
               "kvdepot-bench");
  app.set_version_flag("--version", KVDEPOT_VERSION);
  const std::array commands = {
      AddTransfer(app),   AddLatency(app), AddOverlap(app), AddLookup(app),
      AddScale(app),      AddStart(app),   AddRestart(app), AddSoak(app),
      AddSoakWorker(app), AddKernels(app), AddReplay(app),  AddDisk(app),
      AddCluster(app),    AddFetch(app),   AddSizing(app),  AddRequest(app)};
  return RunCommand(app, commands, argc, argv);
}

}  // namespace
}  // namespace kvdepot::bench

int main(int argc, char** argv) { return kvdepot::RunProgram(kvdepot::bench::Main, argc, argv); }
