// What the adaptive policy tells requests apart by.

#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace kvdepot::cache {

// Three traits of the request that last used a chunk, as the digits of one number in base 5.
using Traits = uint8_t;
enum class Trait : uint8_t {
  kTurn = 25,  // How often its prompt had been used or continued before.
  kSize = 5,   // How many new chunks it brought, in powers of four.
  kGap = 1,    // The time since its last turn, in powers of four around the usual one.
};

inline constexpr std::array kTraits = {Trait::kTurn, Trait::kSize, Trait::kGap};
inline constexpr size_t kValuesOfTrait = 5;
inline constexpr size_t kCombinations = kValuesOfTrait * kValuesOfTrait * kValuesOfTrait;

// `relative_gap` is the gap divided by the usual one.
inline Traits TraitsOf(size_t turn, size_t new_chunks, double relative_gap) {
  constexpr size_t kLast = kValuesOfTrait - 1;
  const size_t size = std::bit_width(new_chunks) / 2;
  const auto gap =
      static_cast<size_t>(std::clamp<double>(std::log2(relative_gap) / 2 + 2.5, 0, kLast));
  return (std::min(turn, kLast) * kValuesOfTrait + std::min(size, kLast)) * kValuesOfTrait + gap;
}

constexpr size_t ValueOf(Trait trait, Traits traits) {
  return traits / static_cast<size_t>(trait) % kValuesOfTrait;
}

}  // namespace kvdepot::cache
