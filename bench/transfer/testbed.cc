#include "bench/transfer/testbed.h"

#include <absl/time/clock.h>

#include <fstream>

#include "client/harness/attach.h"
#include "client/harness/prompt.h"
#include "common/limits.h"

namespace kvdepot::bench {
namespace {

absl::StatusOr<std::vector<std::byte>> ReadSample(const std::string& path) {
  std::vector<std::byte> bytes(std::filesystem::file_size(path));
  if (!std::ifstream(path, std::ios::binary)
           .read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes))) {
    return SystemError("cannot read --sample");
  }
  return bytes;
}

}  // namespace

void TestbedOptions::AddTo(CLI::App& app) {
  app.option_defaults()->always_capture_default();
  app.add_option("--backend", backend, "Where the worker keeps its KV")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}));
  app.add_option("--tokens", tokens, "The prompt's length")->check(CLI::Range(1, 1 << 20));
  app.add_option("--layers", shape.layers, "Layers")->check(CLI::Range(1, 1024));
  app.add_option("--heads", shape.heads, "KV heads")->check(CLI::Range(1, 256));
  app.add_option("--head-size", shape.head_size, "Elements in a head, of 2 bytes each")
      ->check(CLI::Range(1, 4096));
  app.add_option("--block-tokens", shape.block_tokens, "Tokens in a block")
      ->check(CLI::Range(1, 4096));
  app.add_option("--blocks", blocks, "The fewest blocks that the worker has")
      ->check(CLI::Range(0, 1 << 24));
  app.add_flag("--latent", shape.latent, "One tensor in a layer, as with MLA, and not K and V");
  app.add_option("--sample", sample, "KV from bench/kv_sample.py, instead of random bytes")
      ->check(CLI::ExistingFile);
  app.add_option("--path", path, "The daemon's transfer.path")
      ->check(CLI::IsMember({"auto", "direct", "staged"}));
  app.add_option("--codec", codec, "The daemon's transfer.codec")
      ->check(CLI::IsMember({"none", "lossless"}));
  app.add_flag("--gpu-cache", gpu_cache, "Give the daemon a GPU cache as large as its host pool");
  app.add_flag("--surviving", surviving, "Keep the pool in /dev/shm, with host_pool.path");
  app.add_option("--threads", threads, "Threads of the daemon and the limit, without a GPU")
      ->check(CLI::Range(1, 256));
  app.add_flag("--json", json, "Print one JSON object");
}

absl::StatusOr<std::unique_ptr<Testbed>> Testbed::Create(const TestbedOptions& options,
                                                         size_t prompts) {
  const size_t chunks = options.chunks();
  if (chunks == 0) {
    return InvalidArgument("--tokens is less than one block of {}", options.shape.block_tokens);
  }
  std::unique_ptr<Testbed> bed(new Testbed);
  KVD_ASSIGN_OR_RETURN(bed->backend_, harness::ChooseBackend(options.backend));
  const bool on_gpu = bed->backend_ == harness::Backend::kCuda;
  bed->device_ = on_gpu ? harness::FindGpu().value_or("a GPU")
                        : fmt::format("{} CPU threads", options.threads);
  bed->blocks_ = std::max(prompts * chunks + chunks / 4 + 1, options.blocks);
  KVD_ASSIGN_OR_RETURN(bed->worker_,
                       harness::PagedWorker::Create(bed->backend_, options.shape, bed->blocks_));
  if (!options.sample.empty()) {
    KVD_ASSIGN_OR_RETURN(std::vector<std::byte> sample, ReadSample(options.sample));
    KVD_RETURN_IF_ERROR(Within("--sample", bed->worker_->UseSample(std::move(sample))));
  }

  // Each round must push out the one before, which the adaptive policy would guard as a hot set.
  const uint64_t bytes = prompts * options.shape.PromptBytes(chunks);
  const uint64_t pool_bytes = std::max(bytes * 5 / 4, kMiB);
  const std::string settings = fmt::format(
      "{{host_pool: {{size: {}, eviction: lru{}}}, gpu_pool: {{cache_size: {}}}, "
      "transfer: {{path: {}, codec: {}, cpu_threads: {}}}}}",
      pool_bytes, options.surviving ? ", path: " + bed->pool_folder_.path().string() : "",
      options.gpu_cache ? pool_bytes : 0, options.path, options.codec, options.threads);
  KVD_ASSIGN_OR_RETURN(bed->daemon_, harness::PrivateDaemon::Create(settings));
  KVD_RETURN_IF_ERROR(bed->daemon_->Start());
  KVD_ASSIGN_OR_RETURN(bed->client_,
                       harness::Attach(bed->worker_->Options(), bed->daemon_->socket()));
  if (on_gpu) KVD_RETURN_IF_ERROR(bed->daemon_->AwaitPinned());
  const std::span<std::byte> memory = bed->worker_->memory().bytes().first(bytes);
  KVD_ASSIGN_OR_RETURN(bed->machine_,
                       on_gpu ? MakeGpuMachine(memory) : MakeCpuMachine(memory, options.threads));
  return bed;
}

std::vector<Key> Testbed::NewKeys(size_t chunks) {
  return harness::PromptKeys(++seed_, chunks, client_->chunk_tokens());
}

std::vector<int64_t> Testbed::Shuffled(size_t count, size_t length) {
  return harness::Shuffled(count, length, ++seed_);
}

absl::StatusOr<std::vector<Key>> Testbed::StoreNewPrompt(size_t chunks) {
  std::vector<Key> keys = NewKeys(chunks);
  const std::vector<int64_t> from = Shuffled(blocks_, chunks);
  KVD_RETURN_IF_ERROR(worker_->Fill(keys, worker_->SlotsOf(from)));
  KVD_RETURN_IF_ERROR(client_->Store({.keys = keys, .addresses = {Blocks{from}}}).Wait().status);
  KVD_RETURN_IF_ERROR(AwaitWriteBacks());
  return keys;
}

absl::Status Testbed::AwaitWriteBacks() {
  while (true) {
    KVD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, daemon_->GetStatus());
    if (status.holdings().in_use_objects() == 0) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(5));
  }
}

absl::Status AwaitWhole(const Operation& operation, uint64_t bytes) {
  const Outcome outcome = operation.Wait();
  if (!outcome.status.ok() || outcome.bytes == bytes) return outcome.status;
  return absl::DataLossError(fmt::format("{} of {} bytes were moved", outcome.bytes, bytes));
}

}  // namespace kvdepot::bench
