# What `cmake --install` gives for find_package(kvdepot): kvdepot::client and kvdepot::kernels.

include(CMakePackageConfigHelpers)

foreach(name client common kernels proto)
  set_target_properties(kvdepot_${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS kvdepot_${name} EXPORT kvdepot ARCHIVE DESTINATION lib COMPONENT development)
endforeach()
install(DIRECTORY client/cpp/include common/include kernels/include DESTINATION . COMPONENT development)
install(DIRECTORY proto/kvdepot DESTINATION share/kvdepot/proto COMPONENT development)

set(destination lib/cmake/kvdepot)
configure_package_config_file(cmake/kvdepotConfig.cmake.in package/kvdepotConfig.cmake
  INSTALL_DESTINATION ${destination})
# A program written against one release keeps working with every later one.
write_basic_package_version_file(package/kvdepotConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${destination} COMPONENT development)
install(EXPORT kvdepot FILE kvdepotTargets.cmake NAMESPACE kvdepot:: DESTINATION ${destination}
  COMPONENT development)
