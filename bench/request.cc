// kvdepot-bench request: one request of a pretend engine to a running daemon, for trying things
// out.

#include <fmt/format.h>

#include "bench/commands.h"
#include "client/harness/attach.h"
#include "client/harness/paged_worker.h"
#include "client/harness/prompt.h"
#include "common/provenance.h"

namespace kvdepot::bench {
namespace {

struct RequestArguments {
  std::string id;
  std::string socket;
  std::string revision = "1";
  std::string salt;
  uint64_t prompt = 1;
  uint32_t tokens = 1024;
};

absl::Status SendRequest(const RequestArguments& arguments) {
  constexpr harness::ModelShape kShape;
  const std::vector<Key> keys =
      harness::PromptKeys(arguments.prompt ^ uint64_t{SaltTag(arguments.salt)} << 32,
                          arguments.tokens / kShape.block_tokens);
  const std::vector<int64_t> all_blocks = harness::Shuffled(keys.size(), keys.size(), 0);
  const std::span<const int64_t> blocks = all_blocks;
  KVD_ASSIGN_OR_RETURN(const auto worker,
                       harness::PagedWorker::Create(harness::Backend::kCpu, kShape, keys.size()));
  ClientOptions options = worker->Options();
  options.name_space.revision = arguments.revision;
  KVD_ASSIGN_OR_RETURN(const auto client, harness::Attach(options, arguments.socket));

  const Hit hit = client->Lookup(keys, {.salt = arguments.salt, .request_id = arguments.id}).get();
  KVD_RETURN_IF_ERROR(hit.status);
  const LoadRequest load{
      std::span(keys).first(hit.chunks), {Blocks{blocks.first(hit.chunks)}}, hit.lease};
  KVD_RETURN_IF_ERROR(worker->Poison());
  KVD_RETURN_IF_ERROR(client->Load(load).Wait().status);
  KVD_RETURN_IF_ERROR(worker->Verify(load.keys, worker->SlotsOf(blocks.first(hit.chunks))));

  KVD_RETURN_IF_ERROR(worker->Fill(keys, worker->SlotsOf(blocks)));
  const StoreRequest store{.keys = keys,
                           .first_chunk = hit.chunks,
                           .addresses = {Blocks{blocks.subspan(hit.chunks)}},
                           .salt = arguments.salt};
  KVD_RETURN_IF_ERROR(client->Store(store).Wait().status);
  fmt::print("{} of {} tokens hit\n", hit.chunks * kShape.block_tokens,
             keys.size() * kShape.block_tokens);
  return absl::OkStatus();
}

}  // namespace

Command AddRequest(CLI::App& parent) {
  const auto arguments = std::make_shared<RequestArguments>();
  CLI::App* const app = parent.add_subcommand(
      "request", "Look one prompt up in a running daemon, load its hit, and store the rest");
  app->add_option("id", arguments->id, "The request's id")->required();
  app->add_option("--socket", arguments->socket, "The daemon's socket");
  app->add_option("--prompt", arguments->prompt, "Prompts of one number begin alike")
      ->capture_default_str();
  app->add_option("--tokens", arguments->tokens, "Its length; each token takes 128 KiB")
      ->capture_default_str()
      ->check(CLI::Range(16, 131072));
  app->add_option("--revision", arguments->revision, "That of the model, which is named pretend")
      ->capture_default_str();
  app->add_option("--salt", arguments->salt, "Its user's cache salt");
  return {app, [arguments] { return SendRequest(*arguments); }};
}

}  // namespace kvdepot::bench
