kvdepot_library(bench
  SOURCES transfer/command.cc transfer/cpu_machine.cc transfer/latency.cc transfer/overlap.cc
          transfer/testbed.cc transfer/trial.cc lookup/busy_engine.cc lookup/command.cc scale.cc
          restart.cc start.cc request.cc sizing.cc
  CUDA_SOURCES kernels/baselines.cu kernels/cache_trial.cc kernels/command.cc kernels/merge_trial.cc
               kernels/rig.cc transfer/busy_kernel.cu transfer/gpu_machine.cc
  NO_CUDA_SOURCES no_gpu.cc
  LINKS kvdepot_harness kvdepot_health_proto kvdepot_kernels kvdepot_replay_command CLI11::CLI11
        nlohmann_json::nlohmann_json)
add_subdirectory(tiers)
add_subdirectory(soak)

add_executable(kvdepot-bench main.cc)
target_link_libraries(kvdepot-bench PRIVATE kvdepot_bench kvdepot_warnings)
add_dependencies(kvdepot-bench kvdepotd)
install(TARGETS kvdepot-bench COMPONENT bench)

foreach(script graph_timing.py merge_triton.py)
  configure_file(kernels/${script} ${PROJECT_BINARY_DIR}/share/kvdepot/${script} COPYONLY)
  install(FILES kernels/${script} DESTINATION share/kvdepot COMPONENT bench)
endforeach()
