#include "kernels/elements_cpu.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace kvdepot::kernels {
namespace {

constexpr int kFloatFractionBits = 23;
constexpr int kFloatBias = 127;

struct Format {
  int bits;
  int fraction_bits;
  uint32_t largest;  // The code of the largest finite value.
  bool has_infinity;

  uint32_t sign() const { return 1U << (bits - 1); }
  int bias() const { return (1 << (bits - fraction_bits - 2)) - 1; }
};

Format FormatOf(Element element) {
  switch (element) {
    case Element::kFloat16:
      return {16, 10, 0x7BFF, true};
    case Element::kBFloat16:
      return {16, 7, 0x7F7F, true};
    case Element::kFloat8E4M3:
      return {8, 3, 0x7E, false};
    case Element::kFloat8E5M2:
      return {8, 2, 0x7B, true};
    default:
      return {32, kFloatFractionBits, 0x7F7FFFFF, true};
  }
}

// The code of a magnitude, as if the format's exponent had no upper end.
uint64_t Round(uint32_t magnitude, const Format& format) {
  const int float_exponent = std::max(static_cast<int>(magnitude >> kFloatFractionBits), 1);
  const uint64_t significand =
      magnitude - (static_cast<uint32_t>(float_exponent - 1) << kFloatFractionBits);
  const int exponent = float_exponent - kFloatBias + format.bias();
  const int dropped =
      std::min(kFloatFractionBits - format.fraction_bits + std::max(1 - exponent, 0), 32);

  uint64_t kept = significand >> dropped;
  const uint64_t twice_the_rest = 2 * (significand - (kept << dropped));
  if (twice_the_rest + kept % 2 > uint64_t{1} << dropped) ++kept;
  // The leading one, or a carry from rounding, adds itself to the exponent.
  return (static_cast<uint64_t>(std::max(exponent - 1, 0)) << format.fraction_bits) + kept;
}

}  // namespace

float ReadElement(Element element, const std::byte* from) {
  uint32_t code = 0;
  std::memcpy(&code, from, BytesOf(element));
  const Format format = FormatOf(element);
  const uint32_t magnitude = code & (format.sign() - 1);

  float value = format.has_infinity && magnitude == format.largest + 1 ? INFINITY : NAN;
  if (magnitude <= format.largest) {
    const int exponent = std::max(static_cast<int>(magnitude >> format.fraction_bits), 1);
    const uint32_t significand =
        magnitude - (static_cast<uint32_t>(exponent - 1) << format.fraction_bits);
    value = std::ldexp(static_cast<float>(significand),
                       exponent - format.bias() - format.fraction_bits);
  }
  return code == magnitude ? value : -value;
}

void WriteElement(Element element, float value, std::byte* to) {
  const Format format = FormatOf(element);
  uint32_t code = format.sign() - 1;
  if (!std::isnan(value)) {
    const uint64_t ceiling = format.largest + (IsFloat8(element) ? 0 : 1);
    code = static_cast<uint32_t>(
        std::min(Round(std::bit_cast<uint32_t>(std::fabs(value)), format), ceiling));
    if (std::signbit(value)) code |= format.sign();
  }
  std::memcpy(to, &code, BytesOf(element));
}

}  // namespace kvdepot::kernels
