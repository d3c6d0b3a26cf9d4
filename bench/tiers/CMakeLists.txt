# Records with known bytes, and private servers. The tests use them too.
kvdepot_library(tier_rig
  SOURCES private_server.cc private_store.cc record_set.cc tools.cc
  LINKS kvdepot_harness kvdepot_tiers)
configure_file(own_client.py ${PROJECT_BINARY_DIR}/share/kvdepot/own_client.py COPYONLY)
install(FILES own_client.py DESTINATION share/kvdepot COMPONENT bench EXCLUDE_FROM_ALL)

kvdepot_library(tier_bench
  SOURCES cluster_command.cc disk_command.cc fetch_command.cc trial.cc yardsticks.cc
  LINKS kvdepot_tier_rig CLI11::CLI11 nlohmann_json::nlohmann_json)
target_link_libraries(kvdepot_bench PUBLIC kvdepot_tier_bench)
