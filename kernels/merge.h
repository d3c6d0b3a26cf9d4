// A checked merge of attention states, and the arithmetic that the kernel and its twin share.

#pragma once

#include <cmath>
#include <cstddef>

#include "kernels/host_device.h"
#include "kvdepot/element.h"

namespace kvdepot::kernels {

// A tensor indexed by token and head. The strides are in bytes.
struct HeadGrid {
  std::byte* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t element_stride = 0;

  KVD_HOST_DEVICE std::byte* At(uint32_t token, uint32_t head, uint32_t element = 0) const {
    return data + token * token_stride + head * head_stride + element * element_stride;
  }
  KVD_HOST_DEVICE float& FloatAt(uint32_t token, uint32_t head) const {
    return *reinterpret_cast<float*>(At(token, head));
  }
};

struct MergePlan {
  struct State {
    HeadGrid values;
    HeadGrid log_sum_exp;  // The output's may be null.
  };

  State first;
  State second;
  State output;
  Element element = Element::kFloat32;
  uint32_t tokens = 0;
  uint32_t heads = 0;  // Tokens x heads is at most 2^26.
  uint32_t dim = 0;
};

// How much each side counts, for one token and head. An empty side's values must be taken as zeros.
struct MergeWeights {
  KVD_HOST_DEVICE MergeWeights(float first_sum, float second_sum)
      : first_empty(std::isinf(first_sum)), second_empty(std::isinf(second_sum)) {
    if (first_empty) first_sum = -INFINITY;
    if (second_empty) second_sum = -INFINITY;
    // One exponential serves both weights: the larger side's is 1 before they are normalised.
    const float gap = first_empty || second_empty ? INFINITY : fabsf(first_sum - second_sum);
#ifdef __CUDA_ARCH__
    // With a total between 1 and 2, the GPU's own instructions are good to about 2^-22.
    const float ratio = __expf(-gap);
    const float major = __fdividef(1, 1 + ratio);
    const float log_total = __logf(1 + ratio);
#else
    const float ratio = std::exp(-gap);
    const float major = 1 / (1 + ratio);
    const float log_total = std::log1p(ratio);
#endif
    const bool first_leads = first_sum >= second_sum;
    first = first_leads ? major : major * ratio;
    second = first_leads ? major * ratio : major;
    log_sum_exp = (first_leads ? first_sum : second_sum) + log_total;
  }

  KVD_HOST_DEVICE float Blend(float a, float b) const { return a * first + b * second; }

  bool first_empty;
  bool second_empty;
  float first;
  float second;
  float log_sum_exp;
};

// The CPU twin of LaunchMerge.
void RunMerge(const MergePlan& plan);

}  // namespace kvdepot::kernels
