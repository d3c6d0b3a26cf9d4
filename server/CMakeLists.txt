kvdepot_library(layout
  SOURCES layout/copy_plan.cc layout/geometry.cc layout/grouping.cc layout/heads.cc layout/layer_shape.cc
  LINKS kvdepot_kernels absl::flat_hash_set)

kvdepot_library(memory
  SOURCES memory/allocator.cc memory/budget.cc memory/catalog.cc memory/driver.cc
          memory/free_list.cc
          memory/host_pool.cc memory/pool_folder.cc memory/recovery.cc memory/region.cc
          memory/segment.cc
  CUDA_SOURCES memory/gpu.cc memory/gpu_importer.cc
  LINKS kvdepot_common absl::btree absl::inlined_vector PkgConfig::numa PkgConfig::xxhash
        spdlog::spdlog ${CMAKE_DL_LIBS})

kvdepot_library(cache
  SOURCES cache/admission.cc cache/cache.cc cache/event_feed.cc cache/eviction_order.cc
          cache/gpu_cache.cc cache/index.cc cache/labels.cc cache/lease_table.cc
          cache/leased_chunks.cc cache/losses.cc
          cache/object.cc cache/prefix_match.cc cache/restorer.cc
          cache/retentions.cc cache/sweep.cc cache/writer.cc
          cache/policy/adaptive_policy.cc cache/policy/history.cc cache/policy/policy.cc
          cache/policy/reuse_model.cc
  LINKS kvdepot_memory absl::flat_hash_map absl::flat_hash_set nlohmann_json::nlohmann_json)

kvdepot_library(replay
  SOURCES replay/replay.cc replay/sample.cc replay/trace.cc
  LINKS kvdepot_cache)
kvdepot_library(replay_command SOURCES replay/command.cc LINKS kvdepot_replay CLI11::CLI11)
target_compile_options(kvdepot_replay_command PRIVATE -O0)

kvdepot_library(transfer
  SOURCES transfer/executor.cc transfer/fair_queue.cc transfer/host_device.cc transfer/queue.cc
  CUDA_SOURCES transfer/copy_batch.cc transfer/gpu_copier.cc transfer/gpu_device.cc
               transfer/gpu_flight.cc transfer/link.cc transfer/worker_probe.cc
  NO_CUDA_SOURCES transfer/no_gpu_device.cc
  LINKS kvdepot_kernels kvdepot_layout kvdepot_memory)

add_subdirectory(tiers)

kvdepot_library(depot
  SOURCES depot/depot.cc depot/devices.cc depot/directory.cc depot/gpu_survey.cc
          depot/ledger.cc depot/load.cc depot/locate.cc
          depot/lookup.cc depot/notes.cc depot/operation.cc depot/operator_pins.cc depot/quotas.cc
          depot/recent_warnings.cc depot/registry.cc depot/resize.cc depot/store.cc
          depot/write_back.cc
          depot/insight/miss_causes.cc depot/insight/observer.cc depot/insight/questions.cc
          depot/insight/totals.cc depot/purge/purge_log.cc depot/purge/purger.cc
          depot/lower/backlog.cc depot/lower/deadline_pool.cc depot/lower/fetch.cc
          depot/lower/flush.cc depot/lower/generations.cc depot/lower/lower_tier.cc
          depot/lower/lower_tiers.cc depot/lower/prefix_writer.cc depot/lower/read_rate.cc
  LINKS kvdepot_cache kvdepot_replay kvdepot_tiers kvdepot_transfer PkgConfig::prometheus)

kvdepot_library(config
  SOURCES config/keys.cc config/reload.cc config/setting.cc config/settings.cc
          config/tcp_checks.cc config/yaml_documents.cc config/yaml_reader.cc
  LINKS kvdepot_depot PkgConfig::yaml)

kvdepot_library(doctor SOURCES doctor/checks.cc LINKS kvdepot_config)

kvdepot_library(service
  SOURCES service/access.cc service/admin_service.cc service/admin_streams.cc service/attach_call.cc
          service/attach_messages.cc service/cache_service.cc service/descriptor_socket.cc
          service/health_service.cc service/http_server.cc
          service/logging.cc service/messages.cc service/metrics.cc service/reloader.cc
          service/reports.cc service/selections.cc service/server.cc service/socket_files.cc
          service/traffic_reports.cc service/wire.cc
  LINKS kvdepot_doctor kvdepot_health_proto kvdepot_proto gRPC::grpc++_reflection
        nlohmann_json::nlohmann_json httplib::httplib)

add_executable(kvdepotd main.cc)
target_link_libraries(kvdepotd PRIVATE kvdepot_service kvdepot_warnings CLI11::CLI11)
install(TARGETS kvdepotd COMPONENT programs)

foreach(example kvdepot monitored shared-machine tiered)
  configure_file(../config/${example}.yaml ${PROJECT_BINARY_DIR}/share/kvdepot/${example}.yaml COPYONLY)
  install(FILES ../config/${example}.yaml DESTINATION share/kvdepot COMPONENT programs)
endforeach()
