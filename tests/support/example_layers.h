// Small layers for tests of grouping. Only their addresses are used, never their memory.

#pragma once

#include <ranges>
#include <vector>

#include "kvdepot/layout.h"

namespace kvdepot::test {

// Contiguous axes, outermost first.
inline std::vector<Axis> Dense(std::vector<Axis> axes, uint64_t element_bytes) {
  for (Axis& axis : std::views::reverse(axes)) {
    axis.stride = element_bytes;
    element_bytes *= axis.size;
  }
  return axes;
}

// Keys and values of (2, 32 blocks, 16 slots, heads, 64) in fp16.
inline Layer KvLayer(uint64_t heads, std::optional<uint32_t> window = std::nullopt) {
  using enum AxisRole;
  return {
      .dtype = {"float16", 2},
      .tensors = {{.axes = Dense(
                       {{kKeyValue, 2}, {kPage, 32}, {kSlot, 16}, {kHead, heads}, {kChannel, 64}},
                       2)}},
      .window_tokens = window};
}

// Keys only, of (32 blocks, 16 slots, 128) in bf16.
inline Layer KeyOnlyLayer(uint32_t tokens_per_slot = 1) {
  using enum AxisRole;
  return {.dtype = {"bfloat16", 2},
          .tensors = {{.axes = Dense({{kPage, 32}, {kSlot, 16}, {kChannel, 128}}, 2)}},
          .tokens_per_slot = tokens_per_slot};
}

inline constexpr size_t kExampleLayerBytes = size_t{2} * 32 * 16 * 16 * 64 * 2;  // The largest.

// Names the layers "layer0", "layer1" and so on, and lays them all over `data`.
inline Layout LayoutOf(std::vector<Layer> layers, std::vector<EngineGroup> groups, void* data) {
  for (size_t i = 0; i < layers.size(); ++i) {
    layers[i].name = "layer" + std::to_string(i);
    for (Tensor& tensor : layers[i].tensors) tensor.data = data;
  }
  return {std::move(layers), std::move(groups)};
}

}  // namespace kvdepot::test
