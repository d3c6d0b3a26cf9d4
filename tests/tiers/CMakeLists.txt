add_library(kvdepot_tiers_tests OBJECT
  bench_test.cc
  cluster_test.cc
  contract_test.cc
  disk_damage_test.cc
  disk_kill_test.cc
  disk_system_test.cc
  disk_test.cc
  encryption_test.cc
  format_test.cc
  helper_test.cc
  sharded_test.cc
  tier_test.cc
  tls_test.cc
  ../support/redis.cc)
target_link_libraries(kvdepot_tiers_tests PUBLIC kvdepot_tier_rig GTest::gmock PRIVATE kvdepot_warnings)
target_compile_options(kvdepot_tiers_tests PRIVATE -O0)
target_link_libraries(kvdepot-tests PRIVATE kvdepot_tiers_tests)

file(COPY fixtures DESTINATION ${PROJECT_BINARY_DIR}/share/kvdepot PATTERN *.py EXCLUDE)
install(DIRECTORY fixtures DESTINATION share/kvdepot COMPONENT tests EXCLUDE_FROM_ALL
  PATTERN *.py EXCLUDE)
