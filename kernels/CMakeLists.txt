kvdepot_library(kernels
  SOURCES paged_copy_cpu.cc
  CUDA_SOURCES paged_copy_cuda.cu
  LINKS kvdepot_common)
