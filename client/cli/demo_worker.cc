// The demo's two workers. Each does its part, and prints what it measured as JSON.

#include <nlohmann/json.hpp>

#include "client/cli/commands.h"
#include "client/harness/attach.h"
#include "client/harness/paged_worker.h"
#include "client/harness/prompt.h"
#include "client/harness/stopwatch.h"

namespace kvdepot::cli {
namespace {

constexpr harness::ModelShape kShape;

struct WorkerArguments {
  std::string role;
  std::string backend;
  uint32_t tokens = 0;
};

absl::StatusOr<nlohmann::json> Store(harness::PagedWorker& worker, Client& client,
                                     std::span<const Key> keys, std::span<const int64_t> blocks) {
  KVD_RETURN_IF_ERROR(worker.Fill(keys, worker.SlotsOf(blocks)));
  const harness::Stopwatch watch;
  const Outcome outcome =
      client.Store({.keys = keys, .addresses = {Blocks{blocks}}, .ends_request = true}).Wait();
  const double seconds = watch.seconds();
  KVD_RETURN_IF_ERROR(outcome.status);
  return nlohmann::json{{"tokens", outcome.stored_objects * kShape.block_tokens},
                        {"bytes", outcome.bytes},
                        {"seconds", seconds}};
}

absl::StatusOr<nlohmann::json> Load(harness::PagedWorker& worker, Client& client,
                                    std::span<const Key> keys, std::span<const int64_t> blocks) {
  KVD_RETURN_IF_ERROR(worker.Poison());
  const harness::Stopwatch watch;
  const Hit hit = client.Lookup(keys).get();
  KVD_RETURN_IF_ERROR(hit.status);
  keys = keys.first(hit.chunks);
  blocks = blocks.first(hit.chunks);
  const Outcome outcome =
      client.Load({.keys = keys, .addresses = {Blocks{blocks}}, .lease = hit.lease}).Wait();
  const double seconds = watch.seconds();
  KVD_RETURN_IF_ERROR(outcome.status);
  KVD_RETURN_IF_ERROR(worker.Verify(keys, worker.SlotsOf(blocks)));
  return nlohmann::json{{"tokens", hit.chunks * kShape.block_tokens},
                        {"bytes", hit.chunks * kShape.block_bytes()},
                        {"seconds", seconds}};
}

absl::Status Run(const WorkerArguments& arguments, const std::string& socket) {
  const size_t chunks = arguments.tokens / kShape.block_tokens;
  const size_t pool_blocks = chunks + chunks / 8 + 1;
  KVD_ASSIGN_OR_RETURN(const harness::Backend backend, harness::ChooseBackend(arguments.backend));
  KVD_ASSIGN_OR_RETURN(const auto worker,
                       harness::PagedWorker::Create(backend, kShape, pool_blocks));
  KVD_ASSIGN_OR_RETURN(const auto client, harness::Attach(worker->Options(), socket));

  const bool stores = arguments.role == "store";
  const std::vector<Key> keys = harness::PromptKeys(/*seed=*/1, chunks);
  const std::vector<int64_t> blocks = harness::Shuffled(pool_blocks, chunks, stores ? 1 : 2);
  KVD_ASSIGN_OR_RETURN(const nlohmann::json result,
                       (stores ? Store : Load)(*worker, *client, keys, blocks));
  fmt::print("{}\n", result.dump());
  return absl::OkStatus();
}

}  // namespace

void AddDemoWorker(Menu& menu) {
  const auto arguments = std::make_shared<WorkerArguments>();
  CLI::App& app = menu.Add({"demo-worker"}, [arguments](const CommonOptions& common) {
    return Run(*arguments, common.Socket());
  });
  app.group("");
  app.add_option("role", arguments->role)->required();
  app.add_option("backend", arguments->backend)->required();
  app.add_option("tokens", arguments->tokens)->required();
}

}  // namespace kvdepot::cli
