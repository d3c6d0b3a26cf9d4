// Elements on the GPU: their types, and vectors of them that move in one access.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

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
struct alignas(sizeof(T) * kCount) Vector {
  using Bits = Word<sizeof(T) * kCount>;

  __device__ static Vector Load(const std::byte* from) {
    const Bits bits = *reinterpret_cast<const Bits*>(from);
    Vector vector;
    memcpy(static_cast<void*>(&vector), &bits, sizeof bits);
    return vector;
  }
  __device__ void Store(std::byte* to) const {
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
