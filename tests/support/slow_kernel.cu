#include "tests/support/slow_kernel.h"

namespace kvdepot::test {
namespace {

__global__ void SlowCopy(uint4* to, const uint4* from, size_t words, int milliseconds) {
  for (int i = 0; i < 10 * milliseconds; ++i) __nanosleep(100'000);
  for (size_t i = threadIdx.x; i < words; i += blockDim.x) to[i] = from[i];
}

}  // namespace

cudaError_t LaunchSlowCopy(void* to, const void* from, size_t bytes, int milliseconds,
                           cudaStream_t stream) {
  SlowCopy<<<1, 256, 0, stream>>>(static_cast<uint4*>(to), static_cast<const uint4*>(from),
                                  bytes / sizeof(uint4), milliseconds);
  return cudaGetLastError();
}

}  // namespace kvdepot::test
