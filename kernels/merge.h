// A checked merge of attention states, and the arithmetic that the kernel and its twin share.

#pragma once

#include <cmath>
#include <cstddef>

#include "kernels/host_device.h"
#include "kvdepot/element.h"

namespace kvdepot::kernels {

// Something for each token and head. The strides are in bytes.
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
  uint32_t heads = 0;  // Tokens x heads is below 2^31.
  uint32_t dim = 0;
};

// How much each side counts, for one token and head.
class MergeWeights {
 public:
  KVD_HOST_DEVICE MergeWeights(float first, float second)
      : first_empty_(std::isinf(first)), second_empty_(std::isinf(second)) {
    if (first_empty_) first = -INFINITY;
    if (second_empty_) second = -INFINITY;
    const bool first_leads = first >= second;
    larger_ = first_leads ? first : second;
    // One exponential serves both weights: the larger side's is 1 before they are normalised.
    ratio_ = first_empty_ || second_empty_ ? 0 : expf(-fabsf(first - second));
    const float major = 1 / (1 + ratio_);
    first_ = first_leads ? major : major * ratio_;
    second_ = first_leads ? major * ratio_ : major;
  }

  KVD_HOST_DEVICE float Blend(float first, float second) const {
    return (first_empty_ ? 0 : first) * first_ + (second_empty_ ? 0 : second) * second_;
  }
  KVD_HOST_DEVICE float LogSumExp() const { return larger_ + logf(1 + ratio_); }

 private:
  bool first_empty_;
  bool second_empty_;
  float larger_;
  float ratio_;
  float first_;
  float second_;
};

// The CPU twin of LaunchMerge.
void RunMerge(const MergePlan& plan);

}  // namespace kvdepot::kernels
