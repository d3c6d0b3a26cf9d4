#include "kernels/empty_cuda.h"

namespace kvdepot::kernels {
namespace {

__global__ void EmptyKernel() {}

}  // namespace

cudaError_t LaunchEmptyKernel(cudaStream_t stream) {
  EmptyKernel<<<1, 1, 0, stream>>>();
  return cudaGetLastError();
}

}  // namespace kvdepot::kernels
