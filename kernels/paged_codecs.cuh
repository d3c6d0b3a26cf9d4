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

// Divides by one scale, and gives what rounds to the same FP8 as the IEEE quotient does. The
// compiler's division is longer, and much longer for zeros and tiny values.
class ScaleDivider {
 public:
  __device__ explicit ScaleDivider(float scale) : scale_(scale), reciprocal_(1 / scale) {}

  // Whether no step of the division can overflow or underflow while it matters.
  __device__ bool IsExact() const { return scale_ >= 0x1p-60F && scale_ <= 0x1p60F; }

  template <typename Wide>
  __device__ float operator()(Wide element) const {
    const float value = element;
    const float estimate = value * reciprocal_;
    // One correction rounds correctly for every 11-bit significand, as trying them all with every
    // scale shows. For longer ones it takes a second.
    float quotient = Correct(estimate, value);
    if constexpr (sizeof(Wide) > 2) quotient = Correct(quotient, value);
    return fabsf(estimate) < 0x1p17F ? quotient : estimate;  // Otherwise it saturates, or is NaN.
  }

 private:
  // Keeps the sign of a zero.
  __device__ float Correct(float quotient, float value) const {
    return fmaf(-fmaf(quotient, scale_, -value), reciprocal_, quotient);
  }

  const float scale_;
  const float reciprocal_;
};

template <typename Wide, __nv_fp8_interpretation_t kFormat, size_t kCount>
struct Float8Codec {
  // The hardware converts two elements at once.
  static constexpr size_t kPairs = (kCount + 1) / 2;
  using Paged = Vector<Word<kCount / kPairs>, kPairs>;
  using Packed = Vector<Wide, kCount>;
  static constexpr bool kScaled = true;

  __device__ static Paged Encode(const Packed& wide, float scale) {
    if (const ScaleDivider divider(scale); divider.IsExact()) return Narrow(wide, divider);
    return Narrow(wide, [scale](float value) { return value / scale; });
  }

  template <typename Divide>
  __device__ static Paged Narrow(const Packed& wide, Divide divide) {
    Paged narrow;
#pragma unroll
    for (size_t i = 0; i < kPairs; ++i) {
      const float2 pair = {divide(wide.items[2 * i]), divide(wide.items[(2 * i + 1) % kCount])};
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
