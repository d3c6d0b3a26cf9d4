#include "tests/fuzz/mutator.h"

#include <array>
#include <random>

namespace kvdepot::fuzz {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;

std::vector<Message*> MessagesIn(Message& root) {
  std::vector<Message*> all = {&root};
  for (size_t next = 0; next < all.size(); ++next) {
    Message& message = *all[next];
    const Reflection& reflection = *message.GetReflection();
    std::vector<const Field*> fields;
    reflection.ListFields(message, &fields);
    for (const Field* field : fields) {
      if (field->message_type() == nullptr) continue;
      if (!field->is_repeated()) all.push_back(reflection.MutableMessage(&message, field));
      for (int i = 0; field->is_repeated() && i < reflection.FieldSize(message, field); ++i) {
        all.push_back(reflection.MutableRepeatedMessage(&message, field, i));
      }
    }
  }
  return all;
}

class FieldMutator {
 public:
  FieldMutator(Message& root, unsigned seed, ByteMutator mutate_bytes)
      : random_(seed), mutate_bytes_(mutate_bytes) {
    const std::vector<Message*> all = MessagesIn(root);
    message_ = all[random_() % all.size()];
    fields_ = message_->GetReflection();
    const auto& type = *message_->GetDescriptor();
    field_ = type.field(static_cast<int>(random_() % type.field_count()));
  }

  void Run() {
    if (random_() % 16 == 0) return fields_->ClearField(message_, field_);
    field_->is_repeated() ? ChangeList() : ChangeSingle();
  }

 private:
  void ChangeSingle() {
    switch (field_->cpp_type()) {
      case Field::CPPTYPE_UINT32:
        return fields_->SetUInt32(message_, field_, Near(fields_->GetUInt32(*message_, field_)));
      case Field::CPPTYPE_UINT64:
        return fields_->SetUInt64(message_, field_, Near(fields_->GetUInt64(*message_, field_)));
      case Field::CPPTYPE_BOOL:
        return fields_->SetBool(message_, field_, !fields_->GetBool(*message_, field_));
      case Field::CPPTYPE_ENUM:
        return fields_->SetEnumValue(message_, field_, static_cast<int>(random_() % 8) - 1);
      case Field::CPPTYPE_STRING:
        return fields_->SetString(message_, field_, Near(fields_->GetString(*message_, field_)));
      case Field::CPPTYPE_MESSAGE:
        fields_->MutableMessage(message_, field_);
        return;
      default:  // The protocol's requests have no others.
        return;
    }
  }

  void ChangeList() {
    const int size = fields_->FieldSize(*message_, field_);
    const int at = static_cast<int>(random_() % std::max(size, 1));
    const uint64_t choice = size == 0 ? 2 : random_() % 4;
    if (choice < 2) {
      fields_->SwapElements(message_, field_, at, size - 1);
      if (choice == 0) fields_->RemoveLast(message_, field_);
      return;
    }
    // A changed copy of one element joins the list, and may then take that one's place.
    if (field_->cpp_type() == Field::CPPTYPE_MESSAGE) {
      Message& added = *fields_->AddMessage(message_, field_);
      if (size > 0) added.CopyFrom(fields_->GetRepeatedMessage(*message_, field_, at));
      return;
    }
    if (field_->cpp_type() == Field::CPPTYPE_INT64) {
      const int64_t old = size > 0 ? fields_->GetRepeatedInt64(*message_, field_, at) : 0;
      fields_->AddInt64(message_, field_, static_cast<int64_t>(Near(old)));
    } else {
      const uint32_t old = size > 0 ? fields_->GetRepeatedUInt32(*message_, field_, at) : 0;
      fields_->AddUInt32(message_, field_, Near(old));
    }
    if (choice == 2) return;
    fields_->SwapElements(message_, field_, at, size);
    fields_->RemoveLast(message_, field_);
  }

  uint64_t Near(uint64_t number) {
    const uint64_t power = uint64_t{1} << random_() % 64;
    const std::array<uint64_t, 10> choices = {
        number + 1, number - 1, number * 2, number / 2,     random_() % 5,
        power,      power - 1,  -power,     number + power, random_() % 130};
    return choices[random_() % choices.size()];
  }

  std::string Near(std::string text) {
    const size_t size = text.size();
    if (random_() % 4 == 0) return random_() % 2 == 0 ? text + text : text.substr(size / 2);
    text.resize(size + 16);
    text.resize(mutate_bytes_(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
    if (field_->type() == Field::TYPE_STRING) {
      for (char& letter : text) letter &= 0x7F;  // Or the message would not parse.
    }
    return text;
  }

  std::mt19937_64 random_;
  const ByteMutator mutate_bytes_;
  Message* message_;
  const Reflection* fields_;
  const Field* field_;
};

}  // namespace

void MutateField(Message& message, unsigned seed, ByteMutator mutate_bytes) {
  FieldMutator(message, seed, mutate_bytes).Run();
}

}  // namespace kvdepot::fuzz
