// How one thread turns a word of the packed side into a word of the paged side, and back.

#pragma once

#include "kernels/elements_cuda.cuh"

namespace kvdepot::kernels {

template <size_t kBytes>
struct RawCodec {
  using Paged = Vector<Word<kBytes>, 1>;
  using Packed = Paged;
  static constexpr bool kScaled = false;

  __device__ static Paged Encode(const Packed& word, float /*scale*/) { return word; }
  __device__ static Packed Decode(const Paged& word, float /*scale*/) { return word; }
};

template <typename Wide, __nv_fp8_interpretation_t kFormat, size_t kCount>
struct Float8Codec {
  // The hardware converts two elements at once.
  static constexpr size_t kPairs = (kCount + 1) / 2;
  using Paged = Vector<Word<kCount / kPairs>, kPairs>;
  using Packed = Vector<Wide, kCount>;
  static constexpr bool kScaled = true;

  __device__ static Paged Encode(const Packed& wide, float scale) {
    Paged narrow;
#pragma unroll
    for (size_t i = 0; i < kPairs; ++i) {
      const float2 pair = {static_cast<float>(wide.items[2 * i]) / scale,
                           static_cast<float>(wide.items[(2 * i + 1) % kCount]) / scale};
      narrow.items[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, kFormat);
    }
    return narrow;
  }

  __device__ static Packed Decode(const Paged& narrow, float scale) {
    Packed wide;
#pragma unroll
    for (size_t i = 0; i < kPairs; ++i) {
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(narrow.items[i], kFormat));
      wide.items[2 * i] = Wide(pair.x * scale);
      if constexpr (kCount > 1) wide.items[2 * i + 1] = Wide(pair.y * scale);
    }
    return wide;
  }
};

}  // namespace kvdepot::kernels
