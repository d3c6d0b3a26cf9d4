#include <algorithm>

#include "kernels/divisor.h"
#include "kernels/elements_cuda.cuh"
#include "kernels/merge_cuda.h"

namespace kvdepot::kernels {
namespace {

constexpr uint32_t kThreads = 128;
constexpr uint32_t kWarpThreads = 32;
constexpr uint32_t kVectorBytes = 16;

enum Side { kFirst, kSecond, kOutput };

// What one thread works on. The threads of one token and head lie in one warp.
struct Place {
  uint32_t number;  // Of the thread in the grid.
  uint32_t token;
  uint32_t head;
  uint32_t lane;
};

// Any strides. A head's threads take its words in turn.
struct StridedAddresses {
  static constexpr bool kLoops = true;

  __device__ std::byte* Values(Side side, const Place& place, uint32_t element) const {
    return states[side].values.At(place.token, place.head, element);
  }
  __device__ float* Sum(Side side, const Place& place) const {
    return &states[side].log_sum_exp.FloatAt(place.token, place.head);
  }
  __device__ bool WritesSum() const { return states[kOutput].log_sum_exp.data != nullptr; }

  MergePlan::State states[3];
  uint32_t dim;
};

// Contiguous tensors, and one word for each thread. A small merge spends most of its time reading
// parameters and working out addresses, and this has a third of both.
struct DenseAddresses {
  static constexpr bool kLoops = false;

  __device__ std::byte* Values(Side side, const Place& place, uint32_t /*element*/) const {
    return values[side] + uint64_t{place.number} * kVectorBytes;
  }
  __device__ float* Sum(Side side, const Place& place) const {
    return sums[side] + (place.head * tokens + place.token);
  }
  __device__ bool WritesSum() const { return sums[kOutput] != nullptr; }

  std::byte* values[3];
  float* sums[3];
  uint32_t tokens;
};

struct Shape {
  Divisor heads;
  uint32_t lane_bits;  // A token's head has 2^lane_bits threads.
  uint32_t threads;
};

template <typename T, uint32_t kCount, typename Addresses>
__global__ void __launch_bounds__(kThreads)
    MergeKernel(const __grid_constant__ Shape shape, const __grid_constant__ Addresses at) {
  using Values = Vector<T, kCount>;
  const uint32_t number = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t head = number >> shape.lane_bits;
  const Place place{number, head / shape.heads, head % shape.heads,
                    number & ((1U << shape.lane_bits) - 1)};
  uint32_t element = place.lane * kCount;
  if (number >= shape.threads) return;
  if constexpr (Addresses::kLoops) {
    if (element >= at.dim) return;
  }

  // All four loads are in flight before the first is needed.
  Values first = Values::Load(at.Values(kFirst, place, element));
  Values second = Values::Load(at.Values(kSecond, place, element));
  const MergeWeights weights(*at.Sum(kFirst, place), *at.Sum(kSecond, place));
  __syncwarp();  // In place, the others must have read the old log-sum-exp.

  while (true) {
    first.ClearIf(weights.first_empty);
    second.ClearIf(weights.second_empty);
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i)
      first.items[i] = T(weights.Blend(first.items[i], second.items[i]));
    first.Store(at.Values(kOutput, place, element));
    if constexpr (Addresses::kLoops) {
      element += kCount << shape.lane_bits;
      if (element < at.dim) {
        first = Values::Load(at.Values(kFirst, place, element));
        second = Values::Load(at.Values(kSecond, place, element));
        continue;
      }
    }
    break;
  }
  if (place.lane == 0 && at.WritesSum()) *at.Sum(kOutput, place) = weights.log_sum_exp;
}

template <typename T, uint32_t kCount, typename Addresses>
cudaError_t Launch(const MergePlan& plan, Addresses addresses, cudaStream_t stream) {
  const uint32_t lane_bits = std::bit_width(std::min(plan.dim / kCount, kWarpThreads) - 1);
  Shape shape{Divisor(plan.heads), lane_bits, plan.tokens * plan.heads << lane_bits};
  void* arguments[] = {&shape, &addresses};
  return cudaLaunchKernel(MergeKernel<T, kCount, Addresses>,
                          (shape.threads + kThreads - 1) / kThreads, kThreads, arguments, 0,
                          stream);
}

bool AllowsVectors(const MergePlan& plan, const HeadGrid& values) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(values.data) | values.token_stride |
                        values.head_stride | plan.dim * BytesOf(plan.element);
  return values.element_stride == BytesOf(plan.element) && bits % kVectorBytes == 0;
}

bool IsDense(const MergePlan& plan, const MergePlan::State& state) {
  const auto has = [&](const HeadGrid& grid, int64_t token_stride, int64_t head_stride) {
    return grid.data == nullptr || ((plan.tokens == 1 || grid.token_stride == token_stride) &&
                                    (plan.heads == 1 || grid.head_stride == head_stride));
  };
  const uint64_t head_bytes = plan.dim * BytesOf(plan.element);
  return std::has_single_bit(head_bytes) && head_bytes <= kWarpThreads * kVectorBytes &&
         has(state.values, plan.heads * head_bytes, head_bytes) &&
         has(state.log_sum_exp, sizeof(float), plan.tokens * sizeof(float));
}

}  // namespace

cudaError_t LaunchMerge(const MergePlan& plan, cudaStream_t stream) {
  const StridedAddresses strided{{plan.first, plan.second, plan.output}, plan.dim};
  DenseAddresses dense{.tokens = plan.tokens};
  bool is_dense = true;
  bool allows_vectors = true;
  for (const Side side : {kFirst, kSecond, kOutput}) {
    const MergePlan::State& state = strided.states[side];
    dense.values[side] = state.values.data;
    dense.sums[side] = reinterpret_cast<float*>(state.log_sum_exp.data);
    is_dense = is_dense && IsDense(plan, state);
    allows_vectors = allows_vectors && AllowsVectors(plan, state.values);
  }
  return WithWideType(plan.element, [&]<typename T>(T) {
    constexpr uint32_t kCount = kVectorBytes / sizeof(T);
    if (!allows_vectors) return Launch<T, 1>(plan, strided, stream);
    return is_dense ? Launch<T, kCount>(plan, dense, stream)
                    : Launch<T, kCount>(plan, strided, stream);
  });
}

}  // namespace kvdepot::kernels
