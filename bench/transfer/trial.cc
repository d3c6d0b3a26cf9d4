#include "bench/transfer/trial.h"

#include <absl/time/clock.h>

#include "bench/median.h"
#include "bench/transfer/busy_worker.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

// It fills the pool, so that timed stores have to evict, as they do in service.
constexpr uint32_t kWarmUpRounds = 1;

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
  // The same, without what lies before each prompt's window.
  std::vector<int64_t> window_blocks;
  std::vector<int64_t> window_slots;
};

// A round stores a few new prompts one by one, loads them one by one into other blocks, and then
// checks all of the worker's memory. The limit is timed in the same rhythm.
class Trial {
 public:
  Trial(const TransferOptions& options, Testbed& bed)
      : options_(options),
        chunks_(options.chunks()),
        bytes_(options.shape.PromptBytes(chunks_)),
        prompts_(options.prompts()),
        bed_(bed) {}

  absl::StatusOr<TransferResult> Run() {
    for (uint32_t round = 0; round < kWarmUpRounds + options_.rounds; ++round) {
      if (round == kWarmUpRounds) stores_ = loads_ = {};
      keys_.clear();
      for (size_t prompt = 0; prompt < prompts_; ++prompt) {
        std::ranges::copy(bed_.NewKeys(chunks_), std::back_inserter(keys_));
      }
      KVD_RETURN_IF_ERROR(StorePrompts());
      KVD_RETURN_IF_ERROR(bed_.AwaitWriteBacks());
      if (round == 0) {
        KVD_ASSIGN_OR_RETURN(const v1::GetStatusResponse status, bed_.daemon().GetStatus());
        capacity_ratio_ = static_cast<double>(prompts_ * bytes_) /
                          static_cast<double>(status.host_pool().used_bytes());
      }
      KVD_RETURN_IF_ERROR(LoadPrompts());
    }
    return TransferResult{bytes_, stores_.Medians(), loads_.Medians(), capacity_ratio_};
  }

 private:
  using Copy = std::function<absl::Status(size_t prompt)>;

  absl::StatusOr<Placement> Place() {
    const size_t tokens = options_.shape.block_tokens;
    Placement placement{.blocks = bed_.Shuffled(bed_.blocks(), keys_.size())};
    placement.slots = options_.addresses == "scattered"
                          ? bed_.Shuffled(bed_.blocks() * tokens, keys_.size() * tokens)
                          : bed_.worker().SlotsOf(placement.blocks);
    KVD_ASSIGN_OR_RETURN(placement.buffer, bed_.worker().Upload(placement.slots));
    placement.window_blocks = placement.blocks;
    for (size_t i = 0; i < keys_.size(); ++i) {
      if (chunks_ - i % chunks_ > options_.shape.WindowBlocks(chunks_))
        placement.window_blocks[i] = -1;
    }
    placement.window_slots = bed_.worker().SlotsOf(placement.window_blocks);
    return placement;
  }

  template <typename T>
  std::span<const T> PartOf(const std::vector<T>& all, size_t prompt) const {
    return std::span(all).subspan(prompt * chunks_, chunks_);
  }

  std::vector<Addresses> AddressesOf(const Placement& placement, size_t prompt) const {
    if (options_.addresses != "blocks") {
      return {SlotBuffer{placement.buffer.slots + prompt * chunks_ * options_.shape.block_tokens}};
    }
    const Blocks blocks{PartOf(placement.blocks, prompt)};
    if (options_.shape.window_tokens == 0) return {blocks};
    return {blocks, Blocks{PartOf(placement.window_blocks, prompt)}};
  }

  absl::Status StorePrompts() {
    KVD_ASSIGN_OR_RETURN(const Placement from, Place());
    KVD_RETURN_IF_ERROR(bed_.worker().Fill(keys_, from.slots, from.window_slots));
    KVD_RETURN_IF_ERROR(Time(stores_.limit, [this](size_t prompt) {
      return bed_.machine().CopyOut(prompt * bytes_, bytes_);
    }));
    return Time(stores_.transfers, [&](size_t prompt) {
      return AwaitWhole(bed_.client().Store({.keys = PartOf(keys_, prompt),
                                             .addresses = AddressesOf(from, prompt),
                                             .ends_request = true}),
                        bytes_);
    });
  }

  absl::Status LoadPrompts() {
    KVD_ASSIGN_OR_RETURN(const Placement to, Place());
    KVD_RETURN_IF_ERROR(Time(loads_.limit, [this](size_t prompt) {
      return bed_.machine().CopyIn(prompt * bytes_, bytes_);
    }));
    KVD_RETURN_IF_ERROR(bed_.worker().Poison());
    std::vector<uint64_t> leases(prompts_);
    for (size_t i = 0; i < prompts_; ++i)
      leases[i] = bed_.client().Lookup(PartOf(keys_, i)).get().lease;
    KVD_RETURN_IF_ERROR(Time(loads_.transfers, [&](size_t prompt) {
      return AwaitWhole(bed_.client().Load({.keys = PartOf(keys_, prompt),
                                            .addresses = AddressesOf(to, prompt),
                                            .lease = leases[prompt]}),
                        bytes_);
    }));
    return bed_.worker().Verify(keys_, to.slots, to.window_slots);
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
      BusyWorker worker(bed_.machine());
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
  Testbed& bed_;

  double capacity_ratio_ = 0;
  std::vector<Key> keys_;  // Of all this round's prompts.
  Samples stores_;
  Samples loads_;
};

}  // namespace

absl::StatusOr<TransferResult> MeasureTransfers(const TransferOptions& options, Testbed& bed) {
  return Trial(options, bed).Run();
}

}  // namespace kvdepot::bench
