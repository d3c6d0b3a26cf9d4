kvdepot_library(client
  SOURCES cpp/admin.cc cpp/client.cc cpp/connection.cc cpp/control_block.cc
          cpp/descriptor_channel.cc cpp/keys.cc cpp/operation.cc cpp/registration.cc
          cpp/shared_memory.cc
  CUDA_SOURCES cpp/gpu_export.cc
  NO_CUDA_SOURCES cpp/no_gpu_export.cc
  LINKS kvdepot_common kvdepot_proto absl::flat_hash_set absl::leak_check)
target_include_directories(kvdepot_client PUBLIC cpp/include)
add_library(kvdepot::client ALIAS kvdepot_client)

# Pretend workers and private daemons, for the demo, the benchmarks and the tests.
kvdepot_library(harness
  SOURCES harness/paged_worker.cc harness/private_daemon.cc harness/process.cc
          harness/worker_memory.cc
  CUDA_SOURCES harness/gpu_memory.cc
  NO_CUDA_SOURCES harness/no_gpu_memory.cc
  LINKS kvdepot_client)

add_executable(kvdepot cli/demo.cc cli/demo_worker.cc cli/json.cc cli/main.cc cli/status.cc)
target_link_libraries(kvdepot
  PRIVATE kvdepot_harness kvdepot_warnings CLI11::CLI11 nlohmann_json::nlohmann_json)
add_dependencies(kvdepot kvdepotd)
install(TARGETS kvdepot)
