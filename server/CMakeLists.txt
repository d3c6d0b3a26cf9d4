kvdepot_library(layout
  SOURCES layout/copy_plan.cc layout/geometry.cc layout/grouping.cc layout/layer_shape.cc
  LINKS kvdepot_kernels absl::flat_hash_set)

kvdepot_library(memory
  SOURCES memory/allocator.cc memory/free_list.cc memory/host_pool.cc memory/region.cc
  CUDA_SOURCES memory/gpu.cc memory/gpu_importer.cc
  LINKS kvdepot_common absl::btree absl::inlined_vector PkgConfig::numa spdlog::spdlog
        ${CMAKE_DL_LIBS})

kvdepot_library(cache
  SOURCES cache/cache.cc cache/index.cc cache/lease_table.cc cache/prefix_match.cc cache/writer.cc
  LINKS kvdepot_memory absl::flat_hash_set)

kvdepot_library(transfer
  SOURCES transfer/host_device.cc transfer/queue.cc
  CUDA_SOURCES transfer/copy_batch.cc transfer/gpu_copier.cc transfer/gpu_device.cc
  NO_CUDA_SOURCES transfer/no_gpu_device.cc
  LINKS kvdepot_kernels kvdepot_layout kvdepot_memory)

kvdepot_library(depot
  SOURCES depot/depot.cc depot/devices.cc depot/load.cc depot/operation.cc depot/registry.cc
          depot/store.cc depot/waiting_room.cc
  LINKS kvdepot_cache kvdepot_transfer absl::flat_hash_map)

kvdepot_library(config
  SOURCES config/keys.cc config/settings.cc
  LINKS kvdepot_depot PkgConfig::yaml)

kvdepot_library(service
  SOURCES service/admin_service.cc service/attach_call.cc service/attach_messages.cc
          service/cache_service.cc service/descriptor_socket.cc service/early_starter.cc
          service/health_service.cc service/messages.cc service/server.cc service/socket_files.cc
  LINKS kvdepot_depot kvdepot_health_proto kvdepot_proto gRPC::grpc++_reflection)

add_executable(kvdepotd main.cc)
target_link_libraries(kvdepotd PRIVATE kvdepot_config kvdepot_service kvdepot_warnings CLI11::CLI11)
install(TARGETS kvdepotd)

configure_file(../config/kvdepot.yaml ${PROJECT_BINARY_DIR}/share/kvdepot/kvdepot.yaml COPYONLY)
install(FILES ../config/kvdepot.yaml DESTINATION share/kvdepot)
