#pragma once

#include "tests/support/daemon_test.h"

namespace kvdepot::test {

// Some layers that form one engine group.
struct GroupShape {
  ModelShape shape = kSmallModel;
  std::optional<uint32_t> window;
  bool recurrent = false;
  std::optional<uint32_t> replica_of;
};

// A rank of a model that mixes kinds of layer. Block 0 of each group is its null block. The bytes
// differ by group, and by rank unless they are replicated.
class HybridWorker {
 public:
  using Tables = std::vector<Ids>;  // Block ids for each engine group.

  HybridWorker(Backend backend, std::vector<GroupShape> groups, size_t blocks,
               const std::string& socket, const Worker::Edit& edit = nullptr);

  // For each group, blocks from `first` on for so many chunks.
  Tables Consecutive(int64_t first, size_t chunks) const;

  // Computes keys[first_chunk...] into the tables' blocks, and stores them.
  Outcome Store(std::span<const Key> keys, uint32_t first_chunk, const Tables& tables,
                bool ends_request);
  Outcome Store(std::span<const Key> keys) {
    return Store(keys, 0, Consecutive(1, keys.size()), true);
  }
  // Poisons all memory first.
  Outcome Load(std::span<const Key> keys, const Tables& tables, uint64_t lease = 0,
               bool by_layer = false);
  // Checks all memory. A block of 0 or less must not have been written.
  absl::Status Verify(std::span<const Key> keys, const Tables& tables) const;

  uint32_t HitChunks(std::span<const Key> keys);
  Client& client() { return *client_; }

 private:
  std::vector<Key> ContentOf(size_t group, std::span<const Key> keys) const;
  Ids SlotsOf(size_t group, Ids blocks) const;

  std::vector<GroupShape> groups_;
  uint32_t rank_ = 0;
  std::vector<std::unique_ptr<harness::PagedWorker>> parts_;
  std::unique_ptr<Client> client_;
};

}  // namespace kvdepot::test
