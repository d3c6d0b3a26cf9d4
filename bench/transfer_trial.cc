#include "bench/transfer_trial.h"

#include <absl/time/clock.h>

#include "bench/busy_worker.h"
#include "bench/median.h"
#include "client/harness/attach.h"
#include "client/harness/private_daemon.h"
#include "client/harness/prompt.h"

namespace kvdepot::bench {
namespace {

// Enough to fill the pool, so that every timed store has to evict, as it does in service.
constexpr uint32_t kWarmUpRounds = 2;

struct Samples {
  std::vector<double> seconds;
  std::vector<double> limit_seconds;
  std::vector<double> worker_keeps;

  Speed Medians() const { return {Median(seconds), Median(limit_seconds), Median(worker_keeps)}; }
};

// Where a prompt lies in the worker's memory.
struct Placement {
  std::vector<int64_t> blocks;
  std::vector<int64_t> slots;
};

class Trial {
 public:
  explicit Trial(const TransferOptions& options)
      : options_(options),
        chunks_(options.tokens / options.shape.block_tokens),
        pool_blocks_(chunks_ + chunks_ / 4 + 1),
        bytes_(chunks_ * options.shape.block_bytes()) {}

  absl::StatusOr<TransferResult> Run() {
    KVD_RETURN_IF_ERROR(SetUp());
    for (uint32_t round = 0; round < kWarmUpRounds + options_.rounds; ++round) {
      if (round == kWarmUpRounds) stores_ = loads_ = {};
      const std::vector<Key> keys = harness::PromptKeys(round, chunks_, client_->chunk_tokens());
      KVD_RETURN_IF_ERROR(Store(keys));
      KVD_RETURN_IF_ERROR(Load(keys));
    }
    return TransferResult{bytes_, stores_.Medians(), loads_.Medians()};
  }

 private:
  absl::Status SetUp() {
    KVD_ASSIGN_OR_RETURN(
        daemon_,
        harness::PrivateDaemon::Create(fmt::format(
            "{{host_pool: {{size: {}}}, transfer: {{path: {}, cpu_threads: {}}}}}",
            std::max<uint64_t>(bytes_ + bytes_ / 2, 1 << 20), options_.path, options_.threads)));
    KVD_RETURN_IF_ERROR(daemon_->Start());
    KVD_ASSIGN_OR_RETURN(
        worker_, harness::PagedWorker::Create(options_.backend, options_.shape, pool_blocks_));
    KVD_ASSIGN_OR_RETURN(client_, harness::Attach(worker_->Options(), daemon_->socket()));
    const std::span<std::byte> contiguous = worker_->memory().bytes().first(bytes_);
    KVD_ASSIGN_OR_RETURN(machine_, options_.backend == harness::Backend::kCuda
                                       ? MakeGpuMachine(contiguous)
                                       : MakeCpuMachine(contiguous, options_.threads));
    return absl::OkStatus();
  }

  Placement Place() {
    const size_t tokens = options_.shape.block_tokens;
    if (options_.addresses == "scattered") {
      return {.slots = harness::Shuffled(pool_blocks_ * tokens, chunks_ * tokens, ++seed_)};
    }
    Placement placement{.blocks = harness::Shuffled(pool_blocks_, chunks_, ++seed_)};
    placement.slots = worker_->SlotsOf(placement.blocks);
    return placement;
  }

  absl::StatusOr<Addresses> AddressesOf(const Placement& placement) {
    if (options_.addresses == "blocks") return Blocks{placement.blocks};
    KVD_ASSIGN_OR_RETURN(const SlotBuffer buffer, worker_->Upload(placement.slots));
    return buffer;
  }

  absl::Status Store(std::span<const Key> keys) {
    const Placement from = Place();
    KVD_RETURN_IF_ERROR(worker_->Fill(keys, from.slots));
    KVD_ASSIGN_OR_RETURN(const Addresses addresses, AddressesOf(from));
    KVD_RETURN_IF_ERROR(Time([this] { return machine_->CopyOut(); }, stores_.limit_seconds));
    return TimeTransfer([&] { return client_->Store({.keys = keys, .addresses = {addresses}}); },
                        stores_);
  }

  absl::Status Load(std::span<const Key> keys) {
    const Placement to = Place();
    KVD_RETURN_IF_ERROR(Time([this] { return machine_->CopyIn(); }, loads_.limit_seconds));
    KVD_RETURN_IF_ERROR(worker_->Poison());
    KVD_ASSIGN_OR_RETURN(const Addresses addresses, AddressesOf(to));
    const Hit hit = client_->Lookup(keys).get();
    KVD_RETURN_IF_ERROR(hit.error);
    KVD_RETURN_IF_ERROR(TimeTransfer(
        [&] { return client_->Load({.keys = keys, .addresses = {addresses}, .lease = hit.lease}); },
        loads_));
    return worker_->Verify(keys, to.slots);
  }

  absl::Status TimeTransfer(const std::function<Operation()>& start, Samples& samples) {
    Outcome outcome;
    const auto transfer = [&] { return (outcome = start().Wait()).status; };
    KVD_RETURN_IF_ERROR(Time(transfer, samples.seconds, &samples.worker_keeps.emplace_back()));
    if (outcome.bytes == bytes_) return absl::OkStatus();
    return absl::DataLossError(fmt::format("{} of {} bytes were moved", outcome.bytes, bytes_));
  }

  absl::Status Time(const std::function<absl::Status()>& copy, std::vector<double>& seconds,
                    double* worker_keeps = nullptr) {
    absl::Status status;
    const auto timed = [&] {
      const harness::Stopwatch watch;
      status = copy();
      seconds.push_back(watch.seconds());
    };
    if (!options_.busy) {
      timed();
      return status;
    }
    BusyWorker worker(*machine_);
    KVD_ASSIGN_OR_RETURN(const double alone,
                         worker.RateDuring([] { absl::SleepFor(absl::Milliseconds(30)); }));
    KVD_ASSIGN_OR_RETURN(const double beside, worker.RateDuring(timed));
    if (worker_keeps != nullptr) *worker_keeps = beside / alone;
    return status;
  }

  const TransferOptions options_;
  const size_t chunks_;
  const size_t pool_blocks_;
  const uint64_t bytes_;

  std::unique_ptr<harness::PrivateDaemon> daemon_;
  std::unique_ptr<harness::PagedWorker> worker_;
  std::unique_ptr<Client> client_;
  std::unique_ptr<Machine> machine_;

  uint64_t seed_ = 0;
  Samples stores_;
  Samples loads_;
};

}  // namespace

absl::StatusOr<TransferResult> MeasureTransfers(const TransferOptions& options) {
  if (options.tokens < options.shape.block_tokens) {
    return InvalidArgument("--tokens is less than one block of {}", options.shape.block_tokens);
  }
  return Trial(options).Run();
}

}  // namespace kvdepot::bench
