#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <random>
#include <vector>

namespace kvdepot::test {

// Normally distributed bfloat16, with some zeros and some values far below their neighbours.
inline std::vector<std::byte> PlausibleKv(size_t bytes, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  std::vector<std::byte> all(bytes);
  for (size_t at = 0; at + 2 <= bytes; at += 2) {
    const uint64_t kind = random() % 2000;
    const float value = normal(random) * (kind < 20 ? 0 : 1) * (kind == 20 ? 1e-9F : 1);
    const auto top = static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16);
    std::memcpy(&all[at], &top, sizeof top);
  }
  return all;
}

}  // namespace kvdepot::test
