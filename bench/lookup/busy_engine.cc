#include "bench/lookup/busy_engine.h"

#include <absl/time/clock.h>

#include "client/harness/attach.h"
#include "client/harness/prompt.h"
#include "client/harness/stopwatch.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

constexpr uint32_t kRanks = 8;
constexpr size_t kChunks = 128;

const std::vector<int64_t>& PromptBlocks() {
  static const std::vector<int64_t> kBlocks = harness::Shuffled(kChunks, kChunks, 0);
  return kBlocks;
}

}  // namespace

absl::Status BusyEngine::Rank::Store(std::span<const Key> keys) const {
  KVD_RETURN_IF_ERROR(kv->Fill(keys, kv->SlotsOf(PromptBlocks())));
  return client->Store({.keys = keys, .addresses = {Blocks{PromptBlocks()}}}).Wait().status;
}

absl::Status BusyEngine::Rank::StoreAndLoad(std::span<const Key> keys) const {
  KVD_RETURN_IF_ERROR(Store(keys));
  KVD_RETURN_IF_ERROR(kv->Poison());
  const Outcome load = client->Load({.keys = keys, .addresses = {Blocks{PromptBlocks()}}}).Wait();
  if (absl::IsNotFound(load.status)) return absl::OkStatus();  // The other ranks have evicted it.
  KVD_RETURN_IF_ERROR(load.status);
  return kv->Verify(keys, kv->SlotsOf(PromptBlocks()));
}

absl::StatusOr<std::unique_ptr<BusyEngine>> BusyEngine::Start(const std::string& socket) {
  auto engine = std::make_unique<BusyEngine>();
  ClientOptions options;
  for (uint32_t number = 0; number < kRanks; ++number) {
    Rank& rank = engine->ranks_.emplace_back();
    KVD_ASSIGN_OR_RETURN(rank.kv,
                         harness::PagedWorker::Create(harness::Backend::kCpu, kTinyModel, kChunks));
    options = rank.kv->Options();
    options.tenant = options.instance = options.name_space.model = "busy";
    options.name_space.ranks = kRanks;
    options.rank = number;
    KVD_ASSIGN_OR_RETURN(rank.client, harness::Attach(options, socket));
    KVD_RETURN_IF_ERROR(rank.Store(harness::PromptKeys(0, kChunks)));
  }
  const ClientOptions scheduler{.name_space = options.name_space,
                                .tenant = options.tenant,
                                .instance = options.instance,
                                .chunk_tokens = kTinyModel.block_tokens,
                                .lookup_timeout = std::chrono::minutes(1)};
  KVD_ASSIGN_OR_RETURN(engine->scheduler_, harness::Attach(scheduler, socket));

  engine->Repeat([self = engine.get()](uint64_t /*step*/) { return self->TimeLookup(); });
  for (const Rank& rank : engine->ranks_) {
    engine->Repeat(
        [&rank](uint64_t step) { return rank.StoreAndLoad(harness::PromptKeys(step, kChunks)); });
  }
  return engine;
}

void BusyEngine::Repeat(std::function<absl::Status(uint64_t)> step) {
  threads_.emplace_back([this, step = std::move(step)](const std::stop_token& stop) {
    absl::Status status;
    for (uint64_t number = 0; status.ok() && !stop.stop_requested(); ++number)
      status = step(number);
    const absl::MutexLock lock(&mutex_);
    error_.Update(status);
  });
}

absl::Status BusyEngine::TimeLookup() {
  static const std::vector<Key> kKeys = harness::PromptKeys(0, kChunks);
  absl::SleepFor(absl::Milliseconds(1));
  const harness::Stopwatch watch;
  const Hit hit = scheduler_->Lookup(kKeys).get();
  const double seconds = watch.seconds();
  scheduler_->Release(hit.lease);
  KVD_RETURN_IF_ERROR(hit.status);
  if (hit.chunks != kChunks)
    return absl::DataLossError("the busy engine's prompt has been evicted");
  const absl::MutexLock lock(&mutex_);
  slowest_ = std::max(slowest_, seconds);
  return absl::OkStatus();
}

absl::StatusOr<double> BusyEngine::TakeSlowestLookup() {
  const absl::MutexLock lock(&mutex_);
  KVD_RETURN_IF_ERROR(error_);
  return std::exchange(slowest_, 0);
}

}  // namespace kvdepot::bench
