// kvdepot-bench: measures kvdepot beside the hardware's limit, in one run.

#include "bench/commands.h"

namespace kvdepot::bench {
namespace {

int Main(int argc, char** argv) {
  CLI::App app("Measures kvdepot beside the hardware's limit, and checks every byte.",
               "kvdepot-bench");
  app.set_version_flag("--version", KVDEPOT_VERSION);
  const std::array commands = {AddTransfer(app), AddLatency(app),    AddOverlap(app),
                               AddLookup(app),   AddScale(app),      AddStart(app),
                               AddSoak(app),     AddSoakWorker(app), AddKernels(app),
                               AddReplay(app),   AddDisk(app),       AddCluster(app)};
  return RunCommand(app, commands, argc, argv);
}

}  // namespace
}  // namespace kvdepot::bench

int main(int argc, char** argv) { return kvdepot::RunProgram(kvdepot::bench::Main, argc, argv); }
