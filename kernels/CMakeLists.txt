kvdepot_library(kernels
  SOURCES cache_ops.cc coded_copy_cpu.cc elements_cpu.cc merge_cpu.cc merge_op.cc paged_copy_cpu.cc
  CUDA_SOURCES coded_copy_cuda.cu empty_cuda.cu launch.cc merge_cuda.cu paged_copy_cuda.cu
  NO_CUDA_SOURCES no_launch.cc
  LINKS kvdepot_common absl::inlined_vector)
target_include_directories(kvdepot_kernels PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
add_library(kvdepot::kernels ALIAS kvdepot_kernels)
# An array that lands in local memory makes a copy three times as slow, and changes nothing else.
target_compile_options(kvdepot_kernels PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-local-memory-usage>)
