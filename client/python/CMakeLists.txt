# The compiled and generated parts of the wheel, as the component `python`. pyproject.toml builds it.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# What depends on Python's version is in the package nanobind-backend, so one wheel serves them all.
nanobind_add_module(_native BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS
  native/client.cc native/kernels.cc native/keys.cc native/module.cc)
target_link_libraries(_native PRIVATE kvdepot_client kvdepot_kernels kvdepot_warnings)
# torch, grpcio and protobuf bring their own CUDA runtime, gRPC and Abseil, so we export none.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_native PROPERTIES INSTALL_RPATH "")

file(GLOB protos CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/kvdepot/v1/*.proto)
add_custom_command(
  OUTPUT kvdepot/v1/__init__.py
  COMMAND protobuf::protoc -I ${PROJECT_SOURCE_DIR}/proto --python_out . --pyi_out . --grpc_out .
          --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_python_plugin> ${protos}
  COMMAND ${CMAKE_COMMAND} -E touch kvdepot/v1/__init__.py
  DEPENDS ${protos})

add_custom_target(kvdepot_wheel DEPENDS kvdepot/v1/__init__.py)
add_dependencies(kvdepot_wheel _native kvdepot kvdepotd)

install(TARGETS _native DESTINATION kvdepot COMPONENT python)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/kvdepot/v1 DESTINATION kvdepot COMPONENT python)
install(TARGETS kvdepot kvdepotd DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
