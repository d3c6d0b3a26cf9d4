// The kinds of chunk that the adaptive policy tells apart.

#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

namespace kvdepot::cache {

// A turn and a size, of the request that last used a chunk. The turn is how often its prompt had
// been used or continued before. The size is the number of new chunks, in powers of four.
using Kind = uint8_t;

inline constexpr size_t kTurns = 5;
inline constexpr size_t kSizes = 7;
inline constexpr size_t kKinds = kTurns * kSizes;

constexpr Kind KindOf(size_t turn, size_t new_chunks) {
  const size_t size = std::bit_width(new_chunks) / 2;
  return std::min(turn, kTurns - 1) * kSizes + std::min(size, kSizes - 1);
}
constexpr size_t TurnOf(Kind kind) { return kind / kSizes; }
constexpr size_t SizeOf(Kind kind) { return kind % kSizes; }

}  // namespace kvdepot::cache
