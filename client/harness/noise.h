#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

namespace kvdepot::harness {

// The finaliser of SplitMix64: every bit of the result depends on every bit of `value`.
constexpr uint64_t Mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// Random bytes that follow from the seed, at several gigabytes a second.
inline void FillWithNoise(std::span<std::byte> bytes, uint64_t seed) {
  uint64_t state = Mix(seed);
  const auto next = [&state] { return Mix(state += 0x9e3779b97f4a7c15); };
  size_t at = 0;
  for (; at + sizeof state <= bytes.size(); at += sizeof state) {
    const uint64_t word = next();
    std::memcpy(&bytes[at], &word, sizeof word);
  }
  for (; at < bytes.size(); ++at) bytes[at] = static_cast<std::byte>(next());
}

}  // namespace kvdepot::harness
