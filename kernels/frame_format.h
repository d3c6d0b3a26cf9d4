// The lossless code for bfloat16. docs/formats.md promises it to users.
//
// One layer of an object becomes one frame, whose size follows from the layer's alone, so that any
// element can be found without reading the others. An element keeps its sign and mantissa in a
// byte. Its exponent takes four bits: how far it lies below the largest in its group. The few that
// lie too far below go into a small hash table, and if that overflows the layer has no frame.

#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/divisor.h"

namespace kvdepot::kernels {

class FrameFormat {
 public:
  static constexpr uint32_t kGroupElements = 64;
  static constexpr uint32_t kGroupBytes = 2 * kGroupElements;
  // As a code: the exponent is in the table, or else it is 0.
  static constexpr uint32_t kEscape = 15;

  // Smaller layers would gain too little, and the table cannot number the elements of larger ones.
  static constexpr bool Fits(uint64_t layer_bytes) {
    return layer_bytes % kGroupBytes == 0 && layer_bytes >= 1024 && layer_bytes <= (1 << 25);
  }

  // Requires that the layer fits.
  constexpr explicit FrameFormat(uint32_t layer_bytes)
      : layer_bytes_(layer_bytes),
        elements_(layer_bytes / 2),
        table_((end_of_bases() + 15) / 16 * 16),
        slots_((elements_ / 256 + 8) / 4 * 4 - 1),
        by_slots_(slots_) {}

  // The parts of a frame, in bytes from its start. The signs and mantissas come first.
  KVD_HOST_DEVICE constexpr uint32_t codes() const { return elements_; }
  KVD_HOST_DEVICE constexpr uint32_t bases() const { return elements_ + elements_ / 2; }
  KVD_HOST_DEVICE constexpr uint32_t end_of_bases() const {
    return bases() + elements_ / kGroupElements;
  }
  // A word that is 0 unless the table has overflowed.
  KVD_HOST_DEVICE constexpr uint32_t overflow_mark() const { return table_ + 4 * slots_; }
  KVD_HOST_DEVICE constexpr uint32_t bytes() const { return overflow_mark() + 4; }

  struct Place {
    std::byte* frame;  // Aligned to 16 bytes.
    uint32_t element;
  };
  // Where the byte at `offset` of the plain object is, in the coded one.
  KVD_HOST_DEVICE Place PlaceOf(std::byte* object, uint32_t offset) const {
    return {object + size_t{offset / layer_bytes_} * bytes(), offset % layer_bytes_ / 2};
  }

  KVD_HOST_DEVICE static uint32_t ExponentOf(uint32_t value) { return value >> 7 & 0xFF; }
  KVD_HOST_DEVICE static uint32_t RestOf(uint32_t value) {
    return (value >> 8 & 0x80) | (value & 0x7F);
  }
  KVD_HOST_DEVICE static uint32_t CodeOf(uint32_t exponent, uint32_t base) {
    return base - exponent < kEscape ? base - exponent : kEscape;
  }

  // Returns false if the table has no room. take(slot, entry) fills the slot if it is 0.
  template <typename Take>
  KVD_HOST_DEVICE bool AddEscape(Place place, uint32_t exponent, Take take) const {
    for (uint32_t probe = 0; probe < kProbes; ++probe) {
      if (take(SlotOf(place, probe), place.element << 8 | exponent)) return true;
    }
    return false;
  }

  // Whatever the frame holds, this reads only inside it.
  KVD_HOST_DEVICE uint32_t Decode(Place place, uint32_t rest, uint32_t code, uint32_t base) const {
    const uint32_t exponent = code == kEscape ? FindEscape(place) : (base - code) & 0xFF;
    return (rest & 0x80) << 8 | exponent << 7 | (rest & 0x7F);
  }
  KVD_HOST_DEVICE uint32_t Decode(Place place) const {
    const auto* const frame = reinterpret_cast<const uint8_t*>(place.frame);
    const uint32_t i = place.element;
    return Decode(place, frame[i], frame[codes() + i / 2] >> (i % 2 * 4) & 0xF,
                  frame[bases() + i / kGroupElements]);
  }

 private:
  static constexpr uint32_t kProbes = 64;

  // Hashed, because the escapes of one channel are evenly spaced.
  KVD_HOST_DEVICE uint32_t* SlotOf(Place place, uint32_t probe) const {
    return reinterpret_cast<uint32_t*>(place.frame + table_) +
           ((place.element * 0x9E3779B1 >> 8) + probe) % by_slots_;
  }

  KVD_HOST_DEVICE uint32_t FindEscape(Place place) const {
    for (uint32_t probe = 0; probe < kProbes; ++probe) {
      const uint32_t entry = *SlotOf(place, probe);
      if (entry == 0 || entry >> 8 == place.element) return entry & 0xFF;
    }
    return 0;
  }

  Divisor layer_bytes_;
  uint32_t elements_;
  uint32_t table_;
  uint32_t slots_;
  Divisor by_slots_;
};

}  // namespace kvdepot::kernels
