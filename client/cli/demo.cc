// kvdepot demo: one worker process stores a prompt's KV and exits; another loads and checks it.

#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::cli {
namespace {

struct DemoArguments {
  std::string backend = "auto";
  uint32_t tokens = 8192;
};

// What one worker moved.
struct Leg {
  uint64_t tokens = 0;
  uint64_t bytes = 0;
  double seconds = 0;

  double gb_per_second() const { return static_cast<double>(bytes) / seconds / 1e9; }
  std::string Describe() const {
    return fmt::format("{} tokens, {}, in {:.1f} ms ({:.1f} GB/s)", tokens, FormatBytes(bytes),
                       seconds * 1e3, gb_per_second());
  }
};

absl::StatusOr<Leg> RunWorker(const std::string& role, harness::Backend backend, uint32_t tokens,
                              const std::string& socket) {
  KVD_ASSIGN_OR_RETURN(
      const auto worker,
      harness::Process::Start({harness::ProgramPath("kvdepot"), "--socket", socket, "demo-worker",
                               role, NameOf(backend), std::to_string(tokens)}));
  if (const std::optional<int> code = worker->Wait(absl::Minutes(10)); code != 0) {
    return absl::InternalError(fmt::format("the {} worker failed (exit code {}): {}", role,
                                           code.value_or(-1), worker->errors()));
  }
  const nlohmann::json result = nlohmann::json::parse(worker->output());
  return Leg{result.at("tokens"), result.at("bytes"), result.at("seconds")};
}

absl::Status Run(const DemoArguments& arguments, bool json) {
  const auto say = [json](const std::string& line) {
    if (!json) std::cout << line << std::endl;
  };
  const harness::ModelShape shape;
  const uint64_t chunks = arguments.tokens / shape.block_tokens;
  KVD_ASSIGN_OR_RETURN(const harness::Backend backend, harness::ChooseBackend(arguments.backend));
  KVD_ASSIGN_OR_RETURN(const auto daemon, harness::PrivateDaemon::Create(fmt::format(
                                              "host_pool.size: {}", chunks * shape.block_bytes())));
  KVD_RETURN_IF_ERROR(daemon->Start());
  say(fmt::format("Started a private daemon. The workers keep Llama-3.1-8B's KV {}.",
                  backend == harness::Backend::kCuda
                      ? "on the " + harness::FindGpu().value_or("GPU")
                      : "in host memory"));

  KVD_ASSIGN_OR_RETURN(const Leg store,
                       RunWorker("store", backend, arguments.tokens, daemon->socket()));
  say("Worker 1 stored " + store.Describe() + ", and exited.");
  KVD_ASSIGN_OR_RETURN(const Leg load,
                       RunWorker("load", backend, arguments.tokens, daemon->socket()));
  say("Worker 2 loaded " + load.Describe() + ", into other blocks.");
  if (load.tokens != chunks * shape.block_tokens) {
    return absl::DataLossError(
        fmt::format("only {} of {} tokens came back", load.tokens, chunks * shape.block_tokens));
  }
  say("Every byte matches, and the blocks around them are untouched.");

  if (json) {
    const nlohmann::ordered_json result = {{"backend", NameOf(backend)},
                                           {"tokens_stored", store.tokens},
                                           {"tokens_hit", load.tokens},
                                           {"bytes_verified", load.bytes},
                                           {"store_gb_per_s", store.gb_per_second()},
                                           {"load_gb_per_s", load.gb_per_second()}};
    fmt::print("{}\n", result.dump(2));
  }
  return absl::OkStatus();
}

}  // namespace

void AddDemo(Menu& menu) {
  const auto arguments = std::make_shared<DemoArguments>();
  CLI::App& app = menu.Add(
      {"demo",
       "Store a prompt's KV in one process and load it in another, through a private daemon",
       {"demo", "demo --backend cpu --tokens 1024"}},
      [arguments](const CommonOptions& common) { return Run(*arguments, common.json); });
  app.add_option("--backend", arguments->backend, "Where the workers keep their KV")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}))
      ->capture_default_str();
  app.add_option("--tokens", arguments->tokens, "The prompt's length; each token takes 128 KiB")
      ->check(CLI::Range(16, 131072))
      ->capture_default_str();
}

}  // namespace kvdepot::cli
