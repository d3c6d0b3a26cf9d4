// Workers' messages, to and from the bytes that gRPC carries.

#pragma once

#include <absl/status/status.h>
#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

namespace kvdepot::service {

// Counts the fields before it parses them: two bytes on the wire can take a hundred in memory.
absl::Status Decode(const grpc::ByteBuffer& bytes, google::protobuf::Message& request);

grpc::ByteBuffer Encode(const google::protobuf::Message& response);

}  // namespace kvdepot::service
