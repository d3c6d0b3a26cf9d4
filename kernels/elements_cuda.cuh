// Elements on the GPU: their types, and vectors of them that move in the fewest accesses.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <tuple>

#include "kvdepot/element.h"

namespace kvdepot::kernels {

// The built-in type that one access of 1, 2, 4, 8 or 16 bytes moves.
template <size_t kBytes>
using Word = std::tuple_element_t<std::countr_zero(kBytes),
                                  std::tuple<uint8_t, uint16_t, uint32_t, uint2, uint4>>;

template <typename T, size_t kCount>
struct alignas(std::min<size_t>(sizeof(T) * kCount, 16)) Vector {
  static constexpr size_t kAccesses = (sizeof(T) * kCount + 15) / 16;
  using Bits = Word<sizeof(T) * kCount / kAccesses>;

  __device__ static Vector Load(const std::byte* from) {
    Bits bits[kAccesses];
#pragma unroll
    for (size_t i = 0; i < kAccesses; ++i) bits[i] = reinterpret_cast<const Bits*>(from)[i];
    Vector vector;
    memcpy(static_cast<void*>(&vector), &bits, sizeof bits);
    return vector;
  }
  __device__ void Store(std::byte* to) const {
    static_assert(kAccesses == 1);
    Bits bits;
    memcpy(&bits, this, sizeof bits);
    __stwb(reinterpret_cast<Bits*>(to), bits);
  }

  __device__ void ClearIf(bool clear) {
    Bits bits;
    memcpy(&bits, this, sizeof bits);
    if (clear) bits = {};
    memcpy(static_cast<void*>(this), &bits, sizeof bits);
  }

  T items[kCount];
};

// Calls visit(T{}) with the type of a float32, float16 or bfloat16 element.
template <typename Visitor>
auto WithWideType(Element element, Visitor visit) {
  if (element == Element::kFloat16) return visit(__half{});
  if (element == Element::kBFloat16) return visit(__nv_bfloat16{});
  return visit(float{});
}

}  // namespace kvdepot::kernels
