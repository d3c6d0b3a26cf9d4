#include <algorithm>
#include <array>

#include "kernels/divisor.h"
#include "kernels/elements_cuda.cuh"
#include "kernels/merge_cuda.h"

namespace kvdepot::kernels {
namespace {

constexpr uint32_t kThreads = 128;
constexpr uint32_t kWarpThreads = 32;

// The threads along x share one token and head, and lie in one warp.
template <typename T, uint32_t kCount>
__global__ void __launch_bounds__(kThreads)
    MergeKernel(const __grid_constant__ MergePlan plan, const Divisor heads) {
  using Values = Vector<T, kCount>;
  const uint32_t number = blockIdx.x * blockDim.y + threadIdx.y;
  const uint32_t token = number / heads;
  const uint32_t head = number % heads;
  uint32_t at = threadIdx.x * kCount;
  if (token >= plan.tokens || at >= plan.dim) return;

  // All four loads are in flight before the first is needed.
  Values first = Values::Load(plan.first.values.At(token, head, at));
  Values second = Values::Load(plan.second.values.At(token, head, at));
  const MergeWeights weights(plan.first.log_sum_exp.FloatAt(token, head),
                             plan.second.log_sum_exp.FloatAt(token, head));
  while (true) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i)
      first.items[i] = T(weights.Blend(first.items[i], second.items[i]));
    first.Store(plan.output.values.At(token, head, at));
    at += blockDim.x * kCount;
    if (at >= plan.dim) break;
    first = Values::Load(plan.first.values.At(token, head, at));
    second = Values::Load(plan.second.values.At(token, head, at));
  }

  if (plan.output.log_sum_exp.data == nullptr) return;
  __syncwarp();  // In place, the others must have read the old value.
  if (threadIdx.x == 0) plan.output.log_sum_exp.FloatAt(token, head) = weights.LogSumExp();
}

template <typename T, uint32_t kCount>
cudaError_t Launch(MergePlan plan, cudaStream_t stream) {
  const uint32_t threads_per_head = std::min(std::bit_ceil(plan.dim / kCount), kWarpThreads);
  const dim3 block(threads_per_head, kThreads / threads_per_head);
  Divisor heads(plan.heads);
  void* arguments[] = {&plan, &heads};
  return cudaLaunchKernel(MergeKernel<T, kCount>,
                          (plan.tokens * plan.heads + block.y - 1) / block.y, block, arguments, 0,
                          stream);
}

bool AllowsVectors(const MergePlan& plan) {
  const int64_t element_bytes = BytesOf(plan.element);
  return std::ranges::all_of(std::array{plan.first.values, plan.second.values, plan.output.values},
                             [&](const HeadGrid& grid) {
                               const uint64_t bits = reinterpret_cast<uintptr_t>(grid.data) |
                                                     grid.token_stride | grid.head_stride |
                                                     plan.dim * element_bytes;
                               return grid.element_stride == element_bytes && bits % 16 == 0;
                             });
}

}  // namespace

cudaError_t LaunchMerge(const MergePlan& plan, cudaStream_t stream) {
  return WithWideType(plan.element, [&]<typename T>(T) {
    return AllowsVectors(plan) ? Launch<T, 16 / sizeof(T)>(plan, stream)
                               : Launch<T, 1>(plan, stream);
  });
}

}  // namespace kvdepot::kernels
