kvdepot_library(soak
  SOURCES canaries.cc chaos.cc command.cc scoreboard.cc soak_cluster.cc soak_worker.cc
  LINKS kvdepot_tier_rig CLI11::CLI11 nlohmann_json::nlohmann_json)
target_link_libraries(kvdepot_bench PUBLIC kvdepot_soak)
