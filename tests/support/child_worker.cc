#include "tests/support/child_worker.h"

#include <unistd.h>

namespace kvdepot::test {

std::unique_ptr<harness::Process> StartChildWorker(Backend backend, const std::string& socket,
                                                   const std::string& mode) {
  auto child = Must(harness::Process::Start(
      {harness::ProgramPath("kvdepot-tests"), "--child-worker", NameOf(backend), socket, mode}));
  if (!Eventually([&] { return child->output() == "ready\n"; }, absl::Seconds(60))) {
    throw std::runtime_error("the child worker did not start: " + child->errors());
  }
  return child;
}

void JoinPair(ClientOptions& options, uint32_t rank) {
  options.name_space.ranks = 2;
  options.instance = "pair";
  options.rank = rank;
}

int RunChildWorker(std::span<char*> arguments) {
  const std::string mode = arguments[2];
  Worker worker(Must(harness::ChooseBackend(arguments[0])), kLargeModel, kChildBlocks);
  worker.Attach(arguments[1], [&](ClientOptions& options) {
    if (mode == "rank") JoinPair(options, 1);
  });
  worker.Store(PromptKeys(0, 8));
  Must(worker.client().Lookup(PromptKeys(0, 8)).get().status);
  if (mode == "forked" && fork() == 0) {
    for (int tenth = 0; tenth < 600 && access(arguments[1], F_OK) == 0; ++tenth) usleep(100'000);
    _exit(0);
  }
  std::cout << "ready" << std::endl;
  for (uint64_t prompt = 1; mode == "storing"; ++prompt)
    worker.Store(PromptKeys(prompt, kChildBlocks));
  pause();
  return 0;
}

}  // namespace kvdepot::test
