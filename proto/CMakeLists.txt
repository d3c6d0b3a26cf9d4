# A library of the messages and stubs of FILES, which are named without .proto.
function(kvdepot_proto_library name)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "" "" "FILES")
  list(TRANSFORM ARG_FILES REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/\\1.proto" OUTPUT_VARIABLE sources)
  set(generated)
  foreach(suffix pb.h pb.cc grpc.pb.h grpc.pb.cc)
    list(TRANSFORM ARG_FILES REPLACE "(.+)" "${CMAKE_CURRENT_BINARY_DIR}/\\1.${suffix}"
      OUTPUT_VARIABLE files)
    list(APPEND generated ${files})
  endforeach()
  add_custom_command(
    OUTPUT ${generated}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out . --grpc_out .
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${sources}
    DEPENDS ${sources})
  add_library(${name} STATIC ${generated})
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)
  target_link_libraries(${name} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
endfunction()

kvdepot_proto_library(kvdepot_proto FILES kvdepot/v1/admin kvdepot/v1/cache kvdepot/v1/layout)
if(gRPC_VERSION VERSION_GREATER_EQUAL 1.65)  # For grpc_log.h.
  target_link_libraries(kvdepot_proto PUBLIC absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()
kvdepot_proto_library(kvdepot_helper_proto FILES kvdepot/v1/tier_helper)
kvdepot_proto_library(kvdepot_health_proto FILES grpc/health/v1/health)
