#include "bench/soak/soak_worker.h"

#include <absl/time/clock.h>

#include <cstring>
#include <numeric>
#include <random>

#include "bench/soak/scoreboard.h"
#include "client/harness/paged_worker.h"
#include "client/harness/prompt.h"
#include "common/status.h"

namespace kvdepot::bench {
namespace {

using harness::PagedWorker;
using Ids = std::vector<int64_t>;
using Image = std::vector<std::byte>;

struct EngineKind {
  harness::ModelShape shape;
  uint32_t blocks_per_chunk;
  const char* tenant;
};
// The first two differ only in their tenant, which gives the same keys other bytes.
constexpr std::array kEngineKinds = {
    EngineKind{{.layers = 2, .heads = 1, .head_size = 64}, 1, "a"},
    EngineKind{{.layers = 2, .heads = 1, .head_size = 64}, 1, "b"},
    EngineKind{{.layers = 4, .heads = 1, .head_size = 32, .window_tokens = 48}, 1, "a"},
    EngineKind{{.layers = 17, .heads = 1, .head_size = 72, .latent = true}, 2, "b"}};

constexpr size_t kWorkerBlocks = 24;
constexpr size_t kLongestPromptBlocks = 16;
constexpr size_t kDistinctPrompts = 40;
constexpr auto kTransferTimeout = std::chrono::milliseconds(700);  // Some freezes last longer.

class SoakWorker {
 public:
  explicit SoakWorker(const SoakWorkerOptions& options)
      : options_(options),
        kind_(kEngineKinds.at(options.index % kEngineKinds.size())),
        chunk_tokens_(size_t{kind_.blocks_per_chunk} * kind_.shape.block_tokens),
        random_(options.seed) {}

  absl::Status Run() {
    KVD_RETURN_IF_ERROR(Open());
    while (true) {
      const uint64_t prompt = Below(Below(kDistinctPrompts) + 1);
      const std::vector<Key> keys = harness::PromptKeys(
          prompt, Below(kLongestPromptBlocks / kind_.blocks_per_chunk) + 1, chunk_tokens_);
      salt_ = prompt % 3 == 0 ? "" : "salt-" + std::to_string(prompt % 3);
      if (Below(8) == 0) Hint(prompt, keys);
      // Some fetches from the lower tiers are too slow for the second of these rates.
      const Hit hit =
          client_
              ->Lookup(keys, {.prefill_tokens_per_second = Below(4) > 0 ? 0 : 1e6, .salt = salt_})
              .get();
      if (!hit.status.ok()) absl::SleepFor(absl::Milliseconds(5));
      if (hit.chunks > 0) KVD_RETURN_IF_ERROR(Load(keys, hit));
      if (hit.status.ok() && hit.chunks < keys.size()) KVD_RETURN_IF_ERROR(Store(keys, hit.chunks));
    }
  }

 private:
  // Where some chunks lie.
  struct Place {
    Ids blocks;  // Empty if the tokens are scattered.
    Ids slots;
  };

  absl::Status Open() {
    KVD_ASSIGN_OR_RETURN(board_, Scoreboard::Open(options_.scoreboard));
    KVD_ASSIGN_OR_RETURN(const harness::Backend backend, harness::ChooseBackend(options_.backend));
    harness::ModelShape shape = kind_.shape;
    shape.compressible = true;
    KVD_ASSIGN_OR_RETURN(kv_, PagedWorker::Create(backend, shape, kWorkerBlocks));
    KVD_ASSIGN_OR_RETURN(model_, PagedWorker::Create(harness::Backend::kCpu, shape, kWorkerBlocks));
    ClientOptions client = kv_->Options();
    client.socket = options_.socket;
    client.tenant = kind_.tenant;
    client.chunk_tokens = chunk_tokens_;
    KVD_ASSIGN_OR_RETURN(client_, Client::Create(client));
    return absl::OkStatus();
  }

  uint64_t Below(uint64_t end) { return random_() % end; }
  void Dawdle() { absl::SleepFor(absl::Microseconds(Below(400))); }

  void Hint(uint64_t prompt, std::span<const Key> keys) {
    const std::string name = std::to_string(prompt % 8);
    switch (Below(3)) {
      case 0:
        client_->Retain(name, keys, std::chrono::milliseconds(1 + Below(2000)));
        break;
      case 1:
        client_->ReleaseRetained(name);
        break;
      default:
        client_->Prefetch(keys, salt_);
    }
  }

  std::vector<Key> ContentOf(std::span<const Key> keys) const {
    std::vector<Key> content(keys.begin(), keys.end());
    for (Key& key : content) key[0] ^= static_cast<Key::value_type>(kind_.tenant[0]);
    return content;
  }

  Place NewPlace(size_t chunks) {
    if (Below(4) == 0) {
      return {.slots = harness::Shuffled(kWorkerBlocks * kind_.shape.block_tokens,
                                         chunks * chunk_tokens_, random_())};
    }
    const Ids blocks = harness::Shuffled(kWorkerBlocks, chunks * kind_.blocks_per_chunk, random_());
    return {blocks, kv_->SlotsOf(blocks)};
  }

  std::vector<Addresses> AddressesOf(const Place& place) const {
    const Addresses addresses =
        place.blocks.empty() ? Addresses(Slots{place.slots}) : Addresses(Blocks{place.blocks});
    return {kind_.shape.window_tokens > 0 ? 2U : 1U, addresses};
  }

  absl::Status Store(std::span<const Key> keys, uint32_t first) {
    const Place place = NewPlace(keys.size() - first);
    KVD_RETURN_IF_ERROR(kv_->Fill(ContentOf(keys.subspan(first)), place.slots, place.slots));
    const Operation store = client_->Store({.keys = keys,
                                            .first_chunk = first,
                                            .addresses = AddressesOf(place),
                                            .ends_request = true,
                                            .timeout = kTransferTimeout,
                                            .salt = salt_});
    if (Below(8) == 0) {
      Dawdle();
      store.Cancel();
    } else if (store.Wait().stored_objects > 0) {
      ++board_->stores;
    }
    return kv_->Poison();  // If the daemon were still reading, a later load would show it.
  }

  absl::Status Load(std::span<const Key> prompt, const Hit& hit) {
    // Without a lease, or past the hit, chunks may be missing.
    const bool leased = Below(4) > 0;
    if (!leased) client_->Release(hit.lease);
    const std::span<const Key> keys = Below(8) == 0 ? prompt : prompt.first(hit.chunks);
    const Place place = NewPlace(keys.size());
    KVD_RETURN_IF_ERROR(kv_->Poison());
    const Operation load = client_->Load({.keys = keys,
                                          .addresses = AddressesOf(place),
                                          .lease = leased ? hit.lease : 0,
                                          .by_layer = Below(3) == 0,
                                          .timeout = kTransferTimeout});
    const bool cancels = Below(8) == 0;
    if (cancels) KVD_RETURN_IF_ERROR(CancelAndWatch(load, place));
    const Outcome outcome = load.Wait();
    if (!outcome.status.ok()) client_->Release(hit.lease);

    Ids window_slots = place.slots;
    const size_t before_window = keys.size() - kind_.shape.WindowBlocks(keys.size());
    std::fill_n(window_slots.begin(), before_window * chunk_tokens_, -1);
    KVD_RETURN_IF_ERROR(model_->Fill(ContentOf(keys), place.slots, window_slots));
    KVD_RETURN_IF_ERROR(Check(model_->memory().bytes(), place, outcome.unfilled_chunks));
    ++board_->loads;
    if (outcome.status.ok()) {
      ++board_->loads_of.at(options_.index);
    } else {
      ++(cancels ? board_->cancelled_loads : board_->failed_loads);
    }
    return absl::OkStatus();
  }

  // Only the chunks in doubt may change after a cancellation.
  absl::Status CancelAndWatch(const Operation& load, const Place& place) {
    Dawdle();
    const ChunkRange in_doubt = load.Cancel();
    KVD_ASSIGN_OR_RETURN(const Image before, Snapshot());
    load.Wait();
    Dawdle();
    std::vector<uint32_t> chunks(in_doubt.end - in_doubt.first);
    std::iota(chunks.begin(), chunks.end(), in_doubt.first);
    return Check(before, place, chunks);
  }

  absl::StatusOr<Image> Snapshot() {
    Image image(kv_->memory().bytes().size());
    KVD_RETURN_IF_ERROR(kv_->memory().Read(0, image));
    return image;
  }

  // Counts the bytes of all memory, but for some chunks of `place`, that are not as expected.
  absl::Status Check(std::span<const std::byte> expected, const Place& place,
                     std::span<const uint32_t> excused_chunks) {
    std::vector<bool> excused(kWorkerBlocks * kind_.shape.block_tokens);
    for (const uint32_t chunk : excused_chunks) {
      for (size_t i = 0; i < chunk_tokens_; ++i)
        excused[place.slots[chunk * chunk_tokens_ + i]] = true;
    }
    KVD_ASSIGN_OR_RETURN(const Image actual, Snapshot());
    const size_t row = kind_.shape.row_bytes();
    uint64_t checked = 0;
    uint64_t wrong = 0;
    for (size_t at = 0; at < actual.size(); at += row) {
      if (excused[at / row % excused.size()]) continue;
      checked += row;
      if (std::memcmp(&actual[at], &expected[at], row) == 0) continue;
      for (size_t i = at; i < at + row; ++i) wrong += actual[i] != expected[i] ? 1 : 0;
    }
    board_->checked_bytes += checked;
    board_->wrong_bytes += wrong;
    return absl::OkStatus();
  }

  const SoakWorkerOptions options_;
  const EngineKind kind_;
  const size_t chunk_tokens_;
  std::mt19937_64 random_;
  std::string salt_;  // Of the present prompt.
  std::shared_ptr<Scoreboard> board_;
  std::unique_ptr<PagedWorker> kv_;
  std::unique_ptr<PagedWorker> model_;  // Of what `kv_` should hold. The daemon never sees it.
  std::unique_ptr<Client> client_;
};

}  // namespace

absl::Status RunSoakWorker(const SoakWorkerOptions& options) { return SoakWorker(options).Run(); }

}  // namespace kvdepot::bench
