// Reads and writes elements on the CPU, with the very bits that the GPU's conversions give.

#pragma once

#include <cstddef>

#include "kvdepot/element.h"

namespace kvdepot::kernels {

float ReadElement(Element element, const std::byte* from);

// Rounds to the nearest, and ties to even. FP8 saturates at its largest finite value, where the
// others overflow to infinity. Every NaN becomes the one with all bits set but the sign.
void WriteElement(Element element, float value, std::byte* to);

}  // namespace kvdepot::kernels
