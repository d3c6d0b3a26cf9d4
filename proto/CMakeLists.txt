set(generated)
foreach(name layout cache admin)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/kvdepot/v1/${name})
  set(outputs ${stem}.pb.h ${stem}.pb.cc ${stem}.grpc.pb.h ${stem}.grpc.pb.cc)
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I . --cpp_out ${CMAKE_CURRENT_BINARY_DIR}
            --grpc_out ${CMAKE_CURRENT_BINARY_DIR}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> kvdepot/v1/${name}.proto
    DEPENDS kvdepot/v1/${name}.proto kvdepot/v1/layout.proto
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  list(APPEND generated ${outputs})
endforeach()

add_library(kvdepot_proto STATIC ${generated})
target_include_directories(kvdepot_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kvdepot_proto PUBLIC gRPC::grpc++ protobuf::libprotobuf)
