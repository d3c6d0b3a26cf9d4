#include "server/service/wire.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <optional>
#include <string_view>

#include "common/limits.h"
#include "common/status.h"

namespace kvdepot::service {
namespace {

using google::protobuf::FieldDescriptor;

class FieldCounter {
 public:
  // Returns false if the bytes are malformed. Stops early once there are too many fields.
  // NOLINTNEXTLINE(misc-no-recursion): no message of the protocol contains itself.
  bool Count(std::string_view bytes, const google::protobuf::Descriptor& type) {
    google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                 static_cast<int>(bytes.size()));
    while (input.CurrentPosition() < std::ssize(bytes) && ++fields_ <= limits::kMessageFields) {
      const uint32_t tag = input.ReadTag();
      const std::optional<std::string_view> value = ReadValue(tag, bytes, input);
      if (!value) return false;
      const FieldDescriptor* const field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
      if (field == nullptr) continue;
      if (field->message_type() != nullptr && !Count(*value, *field->message_type())) return false;
      if (field->is_packable()) {
        numbers_ += std::ranges::count_if(*value, [](uint8_t byte) { return byte < 0x80; });
      }
    }
    return true;
  }

  size_t fields() const { return fields_; }
  size_t numbers() const { return numbers_; }

 private:
  // Empty unless the value is of the kind that has a length.
  static std::optional<std::string_view> ReadValue(uint32_t tag, std::string_view bytes,
                                                   google::protobuf::io::CodedInputStream& input) {
    enum WireType { kVarint = 0, kFixed64 = 1, kWithLength = 2, kFixed32 = 5 };
    const uint32_t type = tag & 7;
    uint64_t number = 0;
    if (type == kWithLength && input.ReadVarint64(&number) && number <= bytes.size()) {
      const size_t start = input.CurrentPosition();
      if (input.Skip(static_cast<int>(number))) return bytes.substr(start, number);
    }
    if ((type == kVarint && tag != 0 && input.ReadVarint64(&number)) ||
        (type == kFixed64 && input.Skip(8)) || (type == kFixed32 && input.Skip(4))) {
      return "";
    }
    return std::nullopt;
  }

  size_t fields_ = 0;
  size_t numbers_ = 0;
};

}  // namespace

absl::Status Decode(const grpc::ByteBuffer& bytes, google::protobuf::Message& request) {
  const auto malformed = [&] {
    return InvalidArgument("the request is not a valid {}; check that its text is UTF-8",
                           request.GetTypeName());
  };
  grpc::Slice whole;
  if (!bytes.TrySingleSlice(&whole).ok() && !bytes.DumpToSingleSlice(&whole).ok()) {
    return malformed();
  }
  FieldCounter counter;
  if (!counter.Count({reinterpret_cast<const char*>(whole.begin()), whole.size()},
                     *request.GetDescriptor())) {
    return malformed();
  }
  if (counter.fields() > limits::kMessageFields || counter.numbers() > limits::kMessageNumbers) {
    return InvalidArgument(
        "the request is past the limit of {} fields, or of {} numbers in lists; split it",
        limits::kMessageFields, limits::kMessageNumbers);
  }
  return request.ParseFromArray(whole.begin(), static_cast<int>(whole.size())) ? absl::OkStatus()
                                                                               : malformed();
}

grpc::ByteBuffer Encode(const google::protobuf::Message& response) {
  grpc::Slice bytes(response.SerializeAsString());
  return {&bytes, 1};
}

}  // namespace kvdepot::service
