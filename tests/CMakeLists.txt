# One program holds all tests, so that dist/ can carry them to a GPU machine.
add_executable(kvdepot-tests
  main.cc
  daemon/access_test.cc
  daemon/bad_input_test.cc
  daemon/cli_test.cc
  daemon/commands_test.cc
  daemon/container_test.cc
  daemon/deletion_test.cc
  daemon/eviction_test.cc
  daemon/fleet_test.cc
  daemon/grouping_test.cc
  daemon/heads_test.cc
  daemon/hints_test.cc
  daemon/hybrid_test.cc
  daemon/interrupted_transfer_test.cc
  daemon/layouts_test.cc
  daemon/lifecycle_test.cc
  daemon/limits_test.cc
  daemon/liveness_test.cc
  daemon/local_lookups_test.cc
  daemon/lower_tiers_test.cc
  daemon/miss_reasons_test.cc
  daemon/monitoring_test.cc
  daemon/pins_and_quotas_test.cc
  daemon/reload_test.cc
  daemon/resize_test.cc
  daemon/replay_test.cc
  daemon/round_trip_test.cc
  daemon/shards_test.cc
  daemon/sharing_test.cc
  daemon/shortage_test.cc
  daemon/sizing_test.cc
  daemon/slots_test.cc
  daemon/surviving_pool_test.cc
  daemon/tier_fetches_test.cc
  daemon/tier_folders_test.cc
  daemon/tier_writes_test.cc
  daemon/typing_test.cc
  kernels/cache_ops_test.cc
  kernels/kernel_test.cc
  kernels/merge_test.cc
  support/child_worker.cc
  support/hybrid_worker.cc
  support/daemon_test.cc
  support/programs.cc
  support/raw_client.cc
  support/reference_layouts.cc
  support/workloads.cc
  unit/cache_test.cc
  unit/deadline_pool_test.cc
  unit/hit_rate_test.cc
  unit/keys_test.cc
  unit/memory_test.cc
  unit/object_table_test.cc
  unit/policy_test.cc
  unit/queue_test.cc
  unit/read_rate_test.cc
  unit/recovery_test.cc
  unit/retentions_test.cc
  unit/settings_test.cc
  daemon/by_layer_test.cc
  daemon/codec_test.cc
  daemon/gpu_cache_test.cc
  kernels/frame_test.cc)
if(KVDEPOT_HAS_CUDA)
  target_sources(kvdepot-tests
    PRIVATE daemon/gpu_loss_test.cc daemon/gpu_test.cc daemon/stub_test.cc support/slow_kernel.cu)
  add_library(kvdepot-trap MODULE support/trap.cu)
  set_target_properties(kvdepot-trap PROPERTIES PREFIX ""
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  add_dependencies(kvdepot-tests kvdepot-trap)
  install(TARGETS kvdepot-trap DESTINATION bin COMPONENT tests EXCLUDE_FROM_ALL)
endif()
add_library(kvdepot-old-driver MODULE support/old_driver.cc)
set_target_properties(kvdepot-old-driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/share/kvdepot/old-driver)
add_dependencies(kvdepot-tests kvdepot-old-driver)
install(TARGETS kvdepot-old-driver DESTINATION share/kvdepot/old-driver COMPONENT tests EXCLUDE_FROM_ALL)
target_link_libraries(kvdepot-tests
  PRIVATE kvdepot_config kvdepot_harness kvdepot_replay kvdepot_warnings GTest::gmock
          nlohmann_json::nlohmann_json)
set_property(SOURCE unit/hit_rate_test.cc PROPERTY
  COMPILE_DEFINITIONS KVDEPOT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Tests spend their time in other processes and in the libraries, and compile much faster this way.
target_compile_options(kvdepot-tests PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
add_dependencies(kvdepot-tests kvdepot kvdepot-bench kvdepotd round_trip)
install(TARGETS kvdepot-tests COMPONENT tests EXCLUDE_FROM_ALL)
# The cluster's tests run the server settings that this page gives.
configure_file(../docs/tiers.md ${PROJECT_BINARY_DIR}/share/kvdepot/docs/tiers.md COPYONLY)
install(FILES ../docs/tiers.md DESTINATION share/kvdepot/docs COMPONENT tests EXCLUDE_FROM_ALL)

add_subdirectory(fuzz)
add_subdirectory(sanitizers)
add_subdirectory(tiers)

# A suite's name starts with its area, which is its CTest label. Any other suite runs too.
include(GoogleTest)
set(timeout 300)
if(KVDEPOT_SANITIZER)
  set(timeout 1800)
endif()
foreach(area Cli Client Faults Kernels Layout Tiers)
  string(TOLOWER ${area} label)
  set(others "FaultsGpuMemory*")
  if(area STREQUAL "Cli")
    set(others "Client*")
  endif()
  gtest_discover_tests(kvdepot-tests TEST_FILTER "${area}*-${others}" NO_PRETTY_VALUES
    DISCOVERY_TIMEOUT 60 PROPERTIES LABELS ${label} TIMEOUT ${timeout})
  string(APPEND labelled "${area}*:")
endforeach()
gtest_discover_tests(kvdepot-tests TEST_FILTER "-${labelled}" NO_PRETTY_VALUES
  DISCOVERY_TIMEOUT 60 PROPERTIES LABELS other TIMEOUT ${timeout})
gtest_discover_tests(kvdepot-tests TEST_FILTER "FaultsGpuMemory*" NO_PRETTY_VALUES
  DISCOVERY_TIMEOUT 60 PROPERTIES LABELS faults TIMEOUT ${timeout} RUN_SERIAL ON)

# `./run test` puts pytest, promtool and helm on the path.
foreach(area docs interfaces monitoring packaging)
  add_test(NAME Deploy.${area}
    COMMAND env pytest test_${area}.py
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/deploy)
  set_tests_properties(Deploy.${area} PROPERTIES LABELS deploy TIMEOUT 900
    ENVIRONMENT "KVDEPOT_BUILD=${PROJECT_BINARY_DIR};PYTHONDONTWRITEBYTECODE=1"
    SKIP_REGULAR_EXPRESSION "\n([0-9]+ passed, )?[0-9]+ skipped")
endforeach()
