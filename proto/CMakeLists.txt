# A library of the messages and stubs of FILES, which lie under ROOT and are named without .proto.
function(kvdepot_proto_library name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "ROOT" "FILES")
  list(TRANSFORM ARG_FILES REPLACE "(.+)" "${ARG_ROOT}/\\1.proto" OUTPUT_VARIABLE sources)
  set(generated)
  foreach(suffix pb.h pb.cc grpc.pb.h grpc.pb.cc)
    list(TRANSFORM ARG_FILES REPLACE "(.+)" "${CMAKE_CURRENT_BINARY_DIR}/\\1.${suffix}"
      OUTPUT_VARIABLE files)
    list(APPEND generated ${files})
  endforeach()
  add_custom_command(
    OUTPUT ${generated}
    COMMAND protobuf::protoc -I ${ARG_ROOT} --cpp_out . --grpc_out .
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${sources}
    DEPENDS ${sources})
  add_library(${name} STATIC ${generated})
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
  target_link_libraries(${name} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
endfunction()

kvdepot_proto_library(kvdepot_proto ROOT ${CMAKE_CURRENT_SOURCE_DIR}
  FILES kvdepot/v1/admin kvdepot/v1/cache kvdepot/v1/layout)

find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATH_SUFFIXES share/grpc-proto REQUIRED)
kvdepot_proto_library(kvdepot_health_proto ROOT ${GRPC_PROTO_DIR} FILES grpc/health/v1/health)
