// The kernels that the benchmark itself needs: the plain form of a cache copy, and its checks.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace kvdepot::bench {

// Bfloat16 tokens, in two parts: keys and values, or latent and rotary. Strides are in elements.
struct PlainCopy {
  struct Part {
    void* tokens;
    void* cache;
    int64_t token_stride;
    int heads;
    int dim;
  };

  Part first;
  Part second;
  const int64_t* slots;
  const float* scale;  // Null, unless the cache is FP8 E4M3.
  int tokens;
  int block_size;
  int64_t block_stride;
  int64_t slot_stride;
  int64_t head_stride;
  bool gather;
};

// A thread block for each token, and an access for each element.
cudaError_t LaunchPlainCopy(const PlainCopy& copy, cudaStream_t stream);

// Random bits, but for one that keeps every 8-, 16- or 32-bit float finite and below 2.
cudaError_t LaunchFill(void* memory, size_t bytes, uint64_t seed, cudaStream_t stream);

// Adds to `*digest` a number that depends on every byte and its place.
cudaError_t LaunchDigest(const void* memory, size_t bytes, uint64_t* digest, cudaStream_t stream);

}  // namespace kvdepot::bench
