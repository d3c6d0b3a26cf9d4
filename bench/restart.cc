// kvdepot-bench restart: how soon a full pool serves hits again after its daemon is replaced.

#include <absl/time/clock.h>

#include <csignal>

#include "bench/commands.h"
#include "bench/figures.h"
#include "client/harness/attach.h"
#include "client/harness/memory_folder.h"
#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"
#include "client/harness/prompt.h"
#include "client/harness/stopwatch.h"
#include "common/status.h"
#include "common/text.h"

namespace kvdepot::bench {
namespace {

constexpr harness::ModelShape kShape;
constexpr size_t kPromptChunks = 128;
constexpr double kPatienceSeconds = 120;

class RestartTrial {
 public:
  absl::Status FillPool(uint64_t pool_bytes, harness::Backend backend) {
    const uint64_t prompts = pool_bytes / kShape.PromptBytes(kPromptChunks);
    if (prompts == 0) {
      return InvalidArgument("--pool must hold a prompt of {}",
                             FormatBytes(kShape.PromptBytes(kPromptChunks)));
    }
    KVD_ASSIGN_OR_RETURN(
        daemon_, harness::PrivateDaemon::Create(fmt::format(
                     "{{host_pool: {{size: {}, path: {}}}, gpu_pool.reserve: [{}]}}", pool_bytes,
                     folder_.path().string(), backend == harness::Backend::kCuda ? "all" : "")));
    KVD_RETURN_IF_ERROR(daemon_->Start());
    KVD_ASSIGN_OR_RETURN(worker_, harness::PagedWorker::Create(backend, kShape, kPromptChunks));
    KVD_ASSIGN_OR_RETURN(client_, harness::Attach(worker_->Options(), daemon_->socket()));
    // Only the last prompt is loaded again, so the others are stored with its bytes.
    KVD_RETURN_IF_ERROR(worker_->Fill(keys_, worker_->SlotsOf(blocks_)));
    for (uint64_t left = prompts; left-- > 0;) {
      const std::vector<Key> keys = harness::PromptKeys(left, kPromptChunks);
      KVD_RETURN_IF_ERROR(
          client_->Store({.keys = keys, .addresses = {Blocks{blocks_}}}).Wait().status);
    }
    return absl::OkStatus();
  }

  // All times count from the signal. The next daemon is started when the last one has exited.
  absl::Status Restart(int signal, const std::string& name, nlohmann::ordered_json& figures) {
    KVD_RETURN_IF_ERROR(worker_->Poison());
    KVD_ASSIGN_OR_RETURN(const v1::GetStatusResponse before, daemon_->GetStatus());
    figures["used_bytes"] = before.host_pool().used_bytes();
    const harness::Stopwatch watch;
    daemon_->process().Signal(signal);
    daemon_->process().Wait(absl::Seconds(kPatienceSeconds));
    figures[name + "_exited_s"] = watch.seconds();
    KVD_RETURN_IF_ERROR(daemon_->Launch());

    auto hit = client_->Lookup(keys_).get();
    for (; hit.chunks < kPromptChunks; hit = client_->Lookup(keys_).get()) {
      if (watch.seconds() > kPatienceSeconds) {
        return absl::AbortedError("the prompt did not hit again. The daemon wrote:\n" +
                                  daemon_->process().errors());
      }
      absl::SleepFor(absl::Milliseconds(5));
    }
    KVD_RETURN_IF_ERROR(
        client_->Load({.keys = keys_, .addresses = {Blocks{blocks_}}, .lease = hit.lease})
            .Wait()
            .status);
    figures[name + "_loaded_s"] = watch.seconds();
    KVD_ASSIGN_OR_RETURN(const v1::GetStatusResponse after, daemon_->GetStatus());
    if (after.host_pool().used_bytes() != before.host_pool().used_bytes()) {
      return absl::DataLossError("part of the pool did not come back");
    }
    if (before.host_pool().page_locked_bytes() > 0) {
      KVD_RETURN_IF_ERROR(daemon_->AwaitPinned());
      figures[name + "_pinned_s"] = watch.seconds();
    }
    return worker_->Verify(keys_, worker_->SlotsOf(blocks_));
  }

  const harness::PrivateDaemon& daemon() const { return *daemon_; }

 private:
  const std::vector<Key> keys_ = harness::PromptKeys(0, kPromptChunks);
  const std::vector<int64_t> blocks_ = harness::Shuffled(kPromptChunks, kPromptChunks, 0);
  const harness::MemoryFolder folder_;
  std::unique_ptr<harness::PrivateDaemon> daemon_;
  std::unique_ptr<harness::PagedWorker> worker_;
  std::unique_ptr<Client> client_;
};

absl::StatusOr<nlohmann::ordered_json> TimeRestarts(const std::string& size) {
  KVD_ASSIGN_OR_RETURN(const uint64_t bytes, ParseBytes(size));
  KVD_ASSIGN_OR_RETURN(const harness::Backend backend, harness::ChooseBackend("auto"));
  nlohmann::ordered_json figures = {{"device", harness::FindGpu().value_or("no GPU")}};
  RestartTrial trial;
  KVD_RETURN_IF_ERROR(trial.FillPool(bytes, backend));
  if (backend == harness::Backend::kCuda) KVD_RETURN_IF_ERROR(trial.daemon().AwaitPinned());
  KVD_RETURN_IF_ERROR(trial.Restart(SIGTERM, "stopped", figures));
  KVD_RETURN_IF_ERROR(trial.Restart(SIGKILL, "killed", figures));
  return figures;
}

}  // namespace

Command AddRestart(CLI::App& parent) {
  const auto size = std::make_shared<std::string>("64GiB");
  CLI::App* const app = parent.add_subcommand(
      "restart", "Stop and kill a daemon with a full pool in /dev/shm, and time the next hit");
  app->add_option("--pool", *size, "The host pool's size")->capture_default_str();
  const auto json = std::make_shared<bool>();
  app->add_flag("--json", *json, "Print one JSON object");
  return {app, [size, json]() -> absl::Status {
            KVD_ASSIGN_OR_RETURN(const auto figures, TimeRestarts(*size));
            PrintFigures(figures, *json);
            return absl::OkStatus();
          }};
}

}  // namespace kvdepot::bench
