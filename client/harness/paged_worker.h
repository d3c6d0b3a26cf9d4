#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "client/harness/worker_memory.h"
#include "kvdepot/client.h"

namespace kvdepot::harness {

// The KV cache of a model. The defaults are those of Llama-3.1-8B in bfloat16.
struct ModelShape {
  uint32_t layers = 32;
  uint32_t heads = 8;
  uint32_t head_size = 128;
  uint32_t block_tokens = 16;
  bool latent = false;  // A layer has one tensor, as with MLA, and not keys and values.
  // If it is not 0, every other layer has this window, and an engine group of its own.
  uint32_t window_tokens = 0;
  bool compressible = false;  // The bytes of three keys in four are bfloat16 of a few exponents.
  bool by_head = false;       // Each head is an object, as with sharing between TP sizes.

  uint32_t planes_per_layer() const { return latent ? 1 : 2; }
  bool HasWindow(size_t layer) const { return window_tokens > 0 && layer % 2 == 1; }
  size_t WindowBlocks(size_t blocks) const {
    return std::min<size_t>(blocks, (window_tokens + block_tokens - 1) / block_tokens);
  }
  uint64_t row_bytes() const { return uint64_t{heads} * head_size * 2; }
  uint64_t page_bytes() const { return row_bytes() * block_tokens; }
  uint64_t block_bytes() const { return page_bytes() * planes_per_layer() * layers; }
  // What it takes to resume after a prompt.
  uint64_t PromptBytes(size_t blocks) const {
    const size_t spared = window_tokens > 0 ? layers / 2 * (blocks - WindowBlocks(blocks)) : 0;
    return blocks * block_bytes() - spared * planes_per_layer() * page_bytes();
  }
};

// The numbers below `count` in a random order, cut to `length`.
std::vector<int64_t> Shuffled(size_t count, size_t length, uint64_t seed);

// A pretend worker. Each layer is [K and V, block, token, head, element], all in one allocation.
// Its "KV" is random bytes that follow from each token's key and place, so that any process can
// tell what a block should hold.
class PagedWorker {
 public:
  static absl::StatusOr<std::unique_ptr<PagedWorker>> Create(Backend backend,
                                                             const ModelShape& shape,
                                                             size_t blocks);

  // Everything but the socket.
  ClientOptions Options() const;

  // One slot for each token of these blocks.
  std::vector<int64_t> SlotsOf(std::span<const int64_t> blocks) const;

  // From now on a key's KV is one of this sample's blocks. It is [layer, K and V, token, row].
  absl::Status UseSample(std::vector<std::byte> sample);

  // Puts the KV of `keys` at `slots`, and poison everywhere else. A negative slot is left out. The
  // layers with a window have slots of their own.
  absl::Status Fill(std::span<const Key> keys, std::span<const int64_t> slots,
                    std::span<const int64_t> window_slots = {});
  absl::Status Poison() { return memory_->Set(kPoison); }
  // Fails unless every byte of the memory is as Fill would leave it.
  absl::Status Verify(std::span<const Key> keys, std::span<const int64_t> slots,
                      std::span<const int64_t> window_slots = {}) const;

  // Puts a slot mapping into the worker's one slot buffer.
  absl::StatusOr<SlotBuffer> Upload(std::span<const int64_t> slots);

  WorkerMemory& memory() { return *memory_; }

 private:
  static constexpr uint8_t kPoison = 0xA5;

  PagedWorker(const ModelShape& shape, size_t blocks) : shape_(shape), blocks_(blocks) {}

  // A plane is the keys, or the values, of one layer.
  size_t planes() const { return size_t{shape_.planes_per_layer()} * shape_.layers; }
  size_t LayerOf(size_t plane) const { return plane / shape_.planes_per_layer(); }
  size_t plane_bytes() const { return blocks_ * shape_.page_bytes(); }
  std::span<const int64_t> slot_buffer() const;
  // Gives each call a buffer of one plane's size. Large planes are visited in parallel.
  using PlaneVisitor = std::function<absl::Status(size_t plane, std::span<std::byte> image)>;
  absl::Status ForEachPlane(const PlaneVisitor& visit) const;
  void Compose(size_t plane, std::span<const Key> keys, std::span<const int64_t> slots,
               std::span<std::byte> image) const;

  const ModelShape shape_;
  const size_t blocks_;
  std::vector<std::byte> sample_;
  std::unique_ptr<WorkerMemory> memory_;
  std::unique_ptr<WorkerMemory> slot_memory_;
};

}  // namespace kvdepot::harness
