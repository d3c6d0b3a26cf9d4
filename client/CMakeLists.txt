kvdepot_library(client
  SOURCES cpp/admin.cc cpp/client.cc cpp/connection.cc cpp/control_block.cc
          cpp/descriptor_channel.cc cpp/fork_guard.cc cpp/keys.cc cpp/liveness.cc
          cpp/operation.cc cpp/registration.cc cpp/shared_memory.cc
  CUDA_SOURCES cpp/gpu_export.cc
  NO_CUDA_SOURCES cpp/no_gpu_export.cc
  LINKS kvdepot_common kvdepot_proto absl::flat_hash_set absl::leak_check)
target_include_directories(kvdepot_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp/include>)
add_library(kvdepot::client ALIAS kvdepot_client)

# Pretend workers and private daemons, for the demo, the benchmarks and the tests.
kvdepot_library(harness
  SOURCES harness/paged_worker.cc harness/private_daemon.cc harness/process.cc
          harness/worker_memory.cc
  CUDA_SOURCES harness/gpu_memory.cc
  NO_CUDA_SOURCES harness/no_gpu_memory.cc
  LINKS kvdepot_client)

add_executable(kvdepot
  cli/common_options.cc cli/config.cc cli/controls.cc cli/demo.cc cli/demo_worker.cc cli/doctor.cc
  cli/explain.cc cli/help.cc cli/lists.cc cli/main.cc cli/names.cc cli/offline_report.cc
  cli/output.cc cli/progress.cc cli/sizing.cc cli/status.cc cli/sweeps.cc cli/terminal.cc cli/top.cc)
# It waits for people and for the daemon, and its libraries' templates are slow to optimise.
target_compile_options(kvdepot PRIVATE -O0)
target_link_libraries(kvdepot
  PRIVATE kvdepot_harness kvdepot_replay_command kvdepot_warnings CLI11::CLI11
          nlohmann_json::nlohmann_json)
add_dependencies(kvdepot kvdepotd)
install(TARGETS kvdepot COMPONENT programs)
