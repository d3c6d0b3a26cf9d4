#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvdepot {

// Names one chunk of tokens together with all that came before it: 128 bits of a SHA-256.
using Key = std::array<uint8_t, 16>;

// The chunks [first, end) of a list of keys.
struct ChunkRange {
  uint32_t first = 0;
  uint32_t end = 0;

  bool empty() const { return first >= end; }
  bool operator==(const ChunkRange&) const = default;
};

}  // namespace kvdepot
