#include "bench/transfer/trial.h"

#include <absl/time/clock.h>

#include "bench/median.h"
#include "bench/transfer/busy_worker.h"
#include "client/harness/attach.h"
#include "client/harness/private_daemon.h"
#include "client/harness/prompt.h"
#include "common/limits.h"

namespace kvdepot::bench {
namespace {

// They fill the pool, so that every timed store has to evict, as it does in service.
constexpr uint32_t kWarmUpRounds = 2;

// The seconds that copies took, by their place in the round.
struct Times {
  std::vector<double> first;
  std::vector<double> later;
  std::vector<double> worker_keeps;
};

struct Samples {
  Times transfers;
  Times limit;

  Speed Medians() const {
    return {.steady = {Median(transfers.later), Median(limit.later)},
            .after_idle = {Median(transfers.first), Median(limit.first)},
            .worker_keeps = Median(transfers.worker_keeps)};
  }
};

// Where a round's prompts lie in the worker's memory, one after another.
struct Placement {
  std::vector<int64_t> blocks;
  std::vector<int64_t> slots;
  SlotBuffer buffer{};
};

// A round stores a few new prompts one by one, loads them one by one into other blocks, and then
// checks all of the worker's memory. The limit is timed in the same rhythm.
class Trial {
 public:
  explicit Trial(const TransferOptions& options)
      : options_(options),
        chunks_(options.tokens / options.shape.block_tokens),
        bytes_(chunks_ * options.shape.block_bytes()),
        prompts_(std::clamp<size_t>(kGiB / bytes_, 2, 8)),
        pool_blocks_(prompts_ * chunks_ + chunks_ / 4 + 1) {}

  absl::StatusOr<TransferResult> Run() {
    KVD_RETURN_IF_ERROR(SetUp());
    for (uint32_t round = 0; round < kWarmUpRounds + options_.rounds; ++round) {
      if (round == kWarmUpRounds) stores_ = loads_ = {};
      keys_.clear();
      for (size_t prompt = 0; prompt < prompts_; ++prompt) {
        std::ranges::copy(harness::PromptKeys(++seed_, chunks_, client_->chunk_tokens()),
                          std::back_inserter(keys_));
      }
      KVD_RETURN_IF_ERROR(StorePrompts());
      KVD_RETURN_IF_ERROR(LoadPrompts());
    }
    return TransferResult{bytes_, stores_.Medians(), loads_.Medians()};
  }

 private:
  using Copy = std::function<absl::Status(size_t prompt)>;

  absl::Status SetUp() {
    // Each round must push out the one before, which the adaptive policy would guard as a hot set.
    const std::string settings = fmt::format(
        "{{host_pool: {{size: {}, eviction: lru}}, transfer: {{path: {}, cpu_threads: {}}}}}",
        std::max(prompts_ * bytes_ * 5 / 4, kMiB), options_.path, options_.threads);
    KVD_ASSIGN_OR_RETURN(daemon_, harness::PrivateDaemon::Create(settings));
    KVD_RETURN_IF_ERROR(daemon_->Start());
    KVD_ASSIGN_OR_RETURN(
        worker_, harness::PagedWorker::Create(options_.backend, options_.shape, pool_blocks_));
    KVD_ASSIGN_OR_RETURN(client_, harness::Attach(worker_->Options(), daemon_->socket()));
    const std::span<std::byte> memory = worker_->memory().bytes().first(prompts_ * bytes_);
    KVD_ASSIGN_OR_RETURN(machine_, options_.backend == harness::Backend::kCuda
                                       ? MakeGpuMachine(memory)
                                       : MakeCpuMachine(memory, options_.threads));
    return absl::OkStatus();
  }

  absl::StatusOr<Placement> Place() {
    const size_t tokens = options_.shape.block_tokens;
    Placement placement{.blocks = harness::Shuffled(pool_blocks_, keys_.size(), ++seed_)};
    placement.slots = options_.addresses == "scattered"
                          ? harness::Shuffled(pool_blocks_ * tokens, keys_.size() * tokens, seed_)
                          : worker_->SlotsOf(placement.blocks);
    KVD_ASSIGN_OR_RETURN(placement.buffer, worker_->Upload(placement.slots));
    return placement;
  }

  std::span<const Key> KeysOf(size_t prompt) const {
    return std::span(keys_).subspan(prompt * chunks_, chunks_);
  }

  std::vector<Addresses> AddressesOf(const Placement& placement, size_t prompt) const {
    if (options_.addresses == "blocks") {
      return {Blocks{std::span(placement.blocks).subspan(prompt * chunks_, chunks_)}};
    }
    return {SlotBuffer{placement.buffer.slots + prompt * chunks_ * options_.shape.block_tokens}};
  }

  absl::Status StorePrompts() {
    KVD_ASSIGN_OR_RETURN(const Placement from, Place());
    KVD_RETURN_IF_ERROR(worker_->Fill(keys_, from.slots));
    KVD_RETURN_IF_ERROR(Time(stores_.limit, [this](size_t prompt) {
      return machine_->CopyOut(prompt * bytes_, bytes_);
    }));
    return Time(stores_.transfers, [&](size_t prompt) {
      return Await(
          client_->Store({.keys = KeysOf(prompt), .addresses = AddressesOf(from, prompt)}));
    });
  }

  absl::Status LoadPrompts() {
    KVD_ASSIGN_OR_RETURN(const Placement to, Place());
    KVD_RETURN_IF_ERROR(Time(
        loads_.limit, [this](size_t prompt) { return machine_->CopyIn(prompt * bytes_, bytes_); }));
    KVD_RETURN_IF_ERROR(worker_->Poison());
    std::vector<uint64_t> leases(prompts_);
    for (size_t i = 0; i < prompts_; ++i) leases[i] = client_->Lookup(KeysOf(i)).get().lease;
    KVD_RETURN_IF_ERROR(Time(loads_.transfers, [&](size_t prompt) {
      return Await(client_->Load(
          {.keys = KeysOf(prompt), .addresses = AddressesOf(to, prompt), .lease = leases[prompt]}));
    }));
    return worker_->Verify(keys_, to.slots);
  }

  absl::Status Await(const Operation& operation) const {
    const Outcome outcome = operation.Wait();
    if (!outcome.status.ok() || outcome.bytes == bytes_) return outcome.status;
    return absl::DataLossError(fmt::format("{} of {} bytes were moved", outcome.bytes, bytes_));
  }

  absl::Status Time(Times& times, const Copy& copy) {
    absl::Status status;
    const auto idle = [] { absl::SleepFor(absl::Milliseconds(30)); };
    const auto copy_all = [&] {
      for (size_t prompt = 0; prompt < prompts_ && status.ok(); ++prompt) {
        const harness::Stopwatch watch;
        status = copy(prompt);
        (prompt == 0 ? times.first : times.later).push_back(watch.seconds());
      }
    };
    double keeps = 1;
    if (options_.busy) {
      BusyWorker worker(*machine_);
      KVD_ASSIGN_OR_RETURN(const double alone, worker.RateDuring(idle));
      KVD_ASSIGN_OR_RETURN(const double beside, worker.RateDuring(copy_all));
      keeps = beside / alone;
    } else {
      idle();
      copy_all();
    }
    times.worker_keeps.push_back(keeps);
    return status;
  }

  const TransferOptions options_;
  const size_t chunks_;   // Of one prompt.
  const uint64_t bytes_;  // Of one prompt.
  const size_t prompts_;
  const size_t pool_blocks_;

  std::unique_ptr<harness::PrivateDaemon> daemon_;
  std::unique_ptr<harness::PagedWorker> worker_;
  std::unique_ptr<Client> client_;
  std::unique_ptr<Machine> machine_;

  uint64_t seed_ = 0;
  std::vector<Key> keys_;  // Of all this round's prompts.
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
