kvdepot_library(common
  SOURCES files.cc hash.cc provenance.cc sockets.cc text.cc
  CUDA_SOURCES cuda.cc
  LINKS absl::any_invocable absl::cleanup absl::statusor absl::strings absl::synchronization
        absl::time fmt::fmt OpenSSL::Crypto Threads::Threads)
target_include_directories(kvdepot_common PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR};${CMAKE_CURRENT_SOURCE_DIR}/include>"
  $<INSTALL_INTERFACE:include>)
target_compile_definitions(kvdepot_common PUBLIC KVDEPOT_VERSION="${PROJECT_VERSION}")
target_compile_features(kvdepot_common PUBLIC cxx_std_20)
if(KVDEPOT_HAS_CUDA)
  # The static runtime loads the driver on first use, so programs start without one.
  target_link_libraries(kvdepot_common PUBLIC CUDA::cudart_static)
endif()
