// Sorts a rank's layers into transfer groups.

#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <vector>

#include "kvdepot/key.h"
#include "kvdepot/layout.h"
#include "server/layout/geometry.h"

namespace kvdepot::layout {

// Layers of one engine group with one physical shape. A chunk has one object for each group.
struct TransferGroup {
  uint32_t engine_group = 0;
  std::vector<uint32_t> layers;
  uint32_t kv_count = 0;
  uint32_t heads = 0;

  std::optional<uint32_t> window_tokens;
  bool recurrent = false;
  // How many of a prefix's last chunks it takes to resume after it. Unset: all of them.
  std::optional<uint32_t> reach;
  std::optional<uint32_t> replica_of;
  // Set if it is one head of its layers. Its objects then mean the same in any layout in which a
  // group has this head and this fingerprint.
  std::optional<Heads> head;
  Key head_fingerprint{};

  uint32_t tokens_per_block = 0;
  uint32_t pages_per_block = 0;
  uint32_t block_count = 0;
  std::optional<uint32_t> null_block;
  uint32_t blocks_per_chunk = 0;
  uint32_t blocks_per_object = 0;  // The chunk's last ones: all, or one of recurrent state.

  Geometry by_page;
  std::optional<Geometry> by_slot;  // Unset if blocks cannot be cut by token.

  uint64_t object_bytes() const { return by_page.object_bytes(); }
  // 0 if its objects are never coded.
  uint64_t coded_bytes() const {
    return by_page.frame ? layers.size() * by_page.frame->bytes() : 0;
  }
};

struct Grouping {
  std::vector<TransferGroup> groups;  // Ordered by their first layer.
  uint32_t engine_groups = 0;
  uint32_t chunk_tokens = 0;
  // Equal for layouts whose objects mean the same. Addresses, padding and pool sizes do not count.
  Key fingerprint{};
};

// A `chunk_tokens` of 0 asks for the least common multiple of the groups' tokens per block. The
// caller vouches that each tensor's extent is mapped.
absl::StatusOr<Grouping> GroupLayers(const Layout& layout, uint32_t chunk_tokens);

}  // namespace kvdepot::layout
