#include "bench/transfer/busy_kernel.h"

namespace kvdepot::bench {
namespace {

__global__ void BusyKernel(uint4* words) {
  uint4& word = words[size_t{blockIdx.x} * blockDim.x + threadIdx.x];
  word = {word.y * 3 + 1, word.z ^ threadIdx.x, word.w + blockIdx.x, word.x * 5};
}

}  // namespace

cudaError_t LaunchBusyKernel(void* memory, size_t bytes, cudaStream_t stream) {
  constexpr unsigned kThreads = 256;
  BusyKernel<<<bytes / sizeof(uint4) / kThreads, kThreads, 0, stream>>>(
      static_cast<uint4*>(memory));
  return cudaGetLastError();
}

}  // namespace kvdepot::bench
