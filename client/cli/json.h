#pragma once

#include <google/protobuf/message.h>

#include <nlohmann/json.hpp>

namespace kvdepot::cli {

// Every field under its name in the .proto file. Unlike protobuf's own mapping, this writes 64-bit
// numbers as numbers, which is what a script wants of a byte count.
nlohmann::ordered_json ToJson(const google::protobuf::Message& message);

}  // namespace kvdepot::cli
