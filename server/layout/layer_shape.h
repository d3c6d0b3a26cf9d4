// Checks one layer's description, and puts it in one form whatever the engine's.

#pragma once

#include <absl/status/statusor.h>

#include <optional>
#include <string>
#include <vector>

#include "kvdepot/layout.h"

namespace kvdepot::layout {

struct LayerShape {
  // The layer's tensors with their axes in physical order, outermost first. Each has exactly one
  // page axis, and no other axis of size 1.
  std::vector<Tensor> tensors;
  uint32_t element_bytes = 0;
  bool is_bfloat16 = false;

  uint64_t pages = 0;
  uint32_t pages_per_block = 1;
  uint32_t slots_per_page = 1;
  uint32_t tokens_per_block = 0;
  bool whole_blocks_only = false;  // Opaque or recurrent: a block cannot be cut by token.

  uint32_t kv_count = 1;
  uint32_t heads = 1;

  // Equal for layers whose blocks hold the same things in the same order. Padding and the number
  // of pages do not count.
  std::string signature;
};

// `tokens_per_block` is that of the layer's engine group. Without it, the layer's own slots decide.
absl::StatusOr<LayerShape> ShapeOf(const Layer& layer, std::optional<uint32_t> tokens_per_block);

}  // namespace kvdepot::layout
