#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <algorithm>

#include "bench/kernels/baselines.h"
#include "client/harness/noise.h"

namespace kvdepot::bench {
namespace {

constexpr unsigned kBlocks = 2048;
constexpr unsigned kThreads = 256;

template <typename Cached, bool kGather>
__device__ void Move(const PlainCopy::Part& part, int64_t in_tokens, int64_t in_cache,
                     float scale) {
  __nv_bfloat16& wide = static_cast<__nv_bfloat16*>(part.tokens)[in_tokens];
  Cached& cached = static_cast<Cached*>(part.cache)[in_cache];
  if constexpr (sizeof(Cached) == 1) {
    if (kGather) wide = static_cast<float>(cached) * scale;
    if (!kGather) cached = Cached(static_cast<float>(wide) / scale);
  } else {
    if (kGather) wide = cached;
    if (!kGather) cached = wide;
  }
}

template <typename Cached, bool kGather>
__global__ void PlainKernel(const PlainCopy copy) {
  const int64_t token = blockIdx.x;
  const int64_t slot = copy.slots[token];
  if (slot < 0) return;
  const float scale = sizeof(Cached) == 1 ? *copy.scale : 1;
  const int64_t entry =
      slot / copy.block_size * copy.block_stride + slot % copy.block_size * copy.slot_stride;
  // The second part is never wider than the first.
  for (int i = threadIdx.x; i < copy.first.heads * copy.first.dim; i += blockDim.x) {
    const int64_t in_cache = entry + i / copy.first.dim * copy.head_stride + i % copy.first.dim;
    Move<Cached, kGather>(copy.first, token * copy.first.token_stride + i, in_cache, scale);
    if (i < copy.second.heads * copy.second.dim) {
      Move<Cached, kGather>(copy.second, token * copy.second.token_stride + i, in_cache, scale);
    }
  }
}

__global__ void FillKernel(uint64_t* words, size_t count, uint64_t seed) {
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    words[i] = harness::Mix(harness::Mix(seed) + i) & 0xBFBFBFBFBFBFBFBF;
  }
}

__global__ void DigestKernel(const uint64_t* words, size_t count, unsigned long long* digest) {
  uint64_t sum = 0;
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kBlocks * kThreads) {
    sum += harness::Mix(words[i] + harness::Mix(i));
  }
  atomicAdd(digest, sum);
}

}  // namespace

cudaError_t LaunchPlainCopy(const PlainCopy& copy, cudaStream_t stream) {
  auto kernel = copy.gather ? PlainKernel<__nv_bfloat16, true> : PlainKernel<__nv_bfloat16, false>;
  if (copy.scale != nullptr) {
    kernel = copy.gather ? PlainKernel<__nv_fp8_e4m3, true> : PlainKernel<__nv_fp8_e4m3, false>;
  }
  kernel<<<copy.tokens, std::min(copy.first.heads * copy.first.dim, 512), 0, stream>>>(copy);
  return cudaGetLastError();
}

cudaError_t LaunchFill(void* memory, size_t bytes, uint64_t seed, cudaStream_t stream) {
  FillKernel<<<kBlocks, kThreads, 0, stream>>>(static_cast<uint64_t*>(memory), bytes / 8, seed);
  return cudaGetLastError();
}

cudaError_t LaunchDigest(const void* memory, size_t bytes, uint64_t* digest, cudaStream_t stream) {
  DigestKernel<<<kBlocks, kThreads, 0, stream>>>(static_cast<const uint64_t*>(memory), bytes / 8,
                                                 reinterpret_cast<unsigned long long*>(digest));
  return cudaGetLastError();
}

}  // namespace kvdepot::bench
