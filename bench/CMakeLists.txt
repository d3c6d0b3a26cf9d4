kvdepot_library(bench
  SOURCES cpu_machine.cc transfer.cc transfer_trial.cc
  CUDA_SOURCES busy_kernel.cu gpu_machine.cc
  NO_CUDA_SOURCES no_gpu.cc
  LINKS kvdepot_harness CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(kvdepot-bench main.cc)
target_link_libraries(kvdepot-bench PRIVATE kvdepot_bench kvdepot_warnings)
add_dependencies(kvdepot-bench kvdepotd)
install(TARGETS kvdepot-bench)
