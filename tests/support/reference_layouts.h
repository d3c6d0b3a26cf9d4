// The cache layouts of real engines, each stated twice: as the axes that kvdepot is told, and as
// the index arithmetic that an engine's kernel would do. Tests trust only the second.

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kvdepot/layout.h"

namespace kvdepot::test {

struct ReferenceLayout {
  static constexpr size_t kLayers = 3;
  static constexpr size_t kBlocks = 12;
  static constexpr size_t kTokensPerBlock = 8;

  std::string name;
  size_t elements = 0;         // In the whole buffer.
  size_t tokens_per_unit = 1;  // How many tokens move as one.

  // Describes one layer of a buffer that starts at `data` and has elements of `bytes`.
  std::function<Layer(size_t layer, std::byte* data, uint64_t bytes)> describe;
  // The indexes of one layer's elements for the unit at this place of this block.
  std::function<std::vector<size_t>(size_t layer, size_t block, size_t unit)> indexes;
};

std::vector<ReferenceLayout> ReferenceLayouts();

}  // namespace kvdepot::test
