#pragma once

#include <cstdint>

namespace kvdepot::kernels {

// The FP8 formats are those of the Open Compute Project: E4M3 has no infinity, and reaches 448.
enum class Element { kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2 };

constexpr bool IsFloat8(Element element) {
  return element == Element::kFloat8E4M3 || element == Element::kFloat8E5M2;
}

constexpr int64_t BytesOf(Element element) {
  if (IsFloat8(element)) return 1;
  return element == Element::kFloat32 ? 4 : 2;
}

}  // namespace kvdepot::kernels
