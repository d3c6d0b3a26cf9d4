#pragma once

#include <google/protobuf/message.h>

namespace kvdepot::fuzz {

// Changes bytes in place, and returns their new size.
using ByteMutator = size_t (*)(uint8_t* data, size_t size, size_t max_size);

// Changes, adds or removes one field at any depth.
void MutateField(google::protobuf::Message& message, unsigned seed, ByteMutator mutate_bytes);

}  // namespace kvdepot::fuzz
