#include "client/cli/json.h"

#include <google/protobuf/reflection.h>

namespace kvdepot::cli {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

// NOLINTBEGIN(misc-no-recursion): as deep as the schema, which has no cycle.

// Covers the kinds of field that admin.proto has.
Json ValueOf(const Message& message, const FieldDescriptor& field) {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  if (field.is_repeated()) {
    Json list = Json::array();
    for (const Message& item : fields.GetRepeatedFieldRef<Message>(message, &field)) {
      list.push_back(ToJson(item));
    }
    return list;
  }
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return ToJson(fields.GetMessage(message, &field));
    case FieldDescriptor::CPPTYPE_STRING:
      return fields.GetString(message, &field);
    default:
      return fields.GetUInt64(message, &field);
  }
}

}  // namespace

Json ToJson(const Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor& field = *message.GetDescriptor()->field(i);
    object[field.name()] = ValueOf(message, field);
  }
  return object;
}

// NOLINTEND(misc-no-recursion)

}  // namespace kvdepot::cli
