#pragma once

#include <bit>
#include <cstdint>

#include "kernels/host_device.h"

namespace kvdepot::kernels {

// Divides numbers below 2^31 by a multiplication and a shift (Granlund and Montgomery, 1994). A GPU
// has no instruction for division.
class Divisor {
 public:
  constexpr Divisor() : Divisor(1) {}
  // Requires 1 <= value <= 2^31.
  constexpr explicit Divisor(uint32_t value)
      : value_(value),
        shift_(std::bit_width(value - 1)),
        multiplier_(static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1)) {}

  KVD_HOST_DEVICE friend uint32_t operator/(uint32_t number, const Divisor& by) {
    return (static_cast<uint32_t>(uint64_t{number} * by.multiplier_ >> 32) + number) >> by.shift_;
  }
  KVD_HOST_DEVICE friend uint32_t operator%(uint32_t number, const Divisor& by) {
    return number - number / by * by.value_;
  }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace kvdepot::kernels
