add_executable(round_trip round_trip.cc)
target_link_libraries(round_trip PRIVATE kvdepot::client kvdepot_warnings)
install(TARGETS round_trip COMPONENT tests EXCLUDE_FROM_ALL)
