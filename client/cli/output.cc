#include "client/cli/output.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <fmt/format.h>

#include <numeric>

namespace kvdepot::cli {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Columns on a terminal, as fmt counts them when it pads.
size_t WidthOf(const std::string& text) {
  return 2 * text.size() - fmt::formatted_size("{:{}}", text, text.size());
}

// As much of the end of the text as fits, since the names of models differ there.
std::string EndOf(std::string text, size_t columns) {
  if (WidthOf(text) <= columns) return text;
  const auto goes_on_a_letter = [](char byte) { return (byte & 0xC0) == 0x80; };
  while (goes_on_a_letter(text.front()) || WidthOf(text) + 2 > columns) text.erase(0, 1);
  return ".." + text;
}

// NOLINTBEGIN(misc-no-recursion): as deep as the schema, which has no cycle.

// These two cover the kinds of field that admin.proto has.
Json ValueOf(const Message& message, const FieldDescriptor& field) {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  // Protobuf puts each `optional` field into a oneof of its own, which is not a real one.
  const bool is_optional = field.containing_oneof() != field.real_containing_oneof();
  if (is_optional && !fields.HasField(message, &field)) return nullptr;
  switch (field.type()) {
    case FieldDescriptor::TYPE_MESSAGE:
      return ToJson(fields.GetMessage(message, &field));
    case FieldDescriptor::TYPE_STRING:
      return fields.GetString(message, &field);
    case FieldDescriptor::TYPE_BYTES:
      return absl::BytesToHexString(fields.GetString(message, &field));
    case FieldDescriptor::TYPE_ENUM:
      return WordFor(std::string(fields.GetEnum(message, &field)->name()));
    case FieldDescriptor::TYPE_BOOL:
      return fields.GetBool(message, &field);
    case FieldDescriptor::TYPE_UINT32:
      return fields.GetUInt32(message, &field);
    default:
      return fields.GetUInt64(message, &field);
  }
}

Json ItemsOf(const Message& message, const FieldDescriptor& field) {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  Json items = field.is_map() ? Json::object() : Json::array();
  for (int i = 0; i < fields.FieldSize(message, &field); ++i) {
    Json item = field.type() == FieldDescriptor::TYPE_STRING
                    ? Json(fields.GetRepeatedString(message, &field, i))
                    : ToJson(fields.GetRepeatedMessage(message, &field, i));
    if (field.is_map()) {
      items[item["key"].get<std::string>()] = item["value"];
    } else {
      items.push_back(std::move(item));
    }
  }
  return items;
}

}  // namespace

Json ToJson(const Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor& field = *message.GetDescriptor()->field(i);
    object[field.name()] = field.is_repeated() ? ItemsOf(message, field) : ValueOf(message, field);
  }
  return object;
}

// NOLINTEND(misc-no-recursion)

void PrintJson(const Json& value, bool one_line) {
  fmt::print("{}\n", value.dump(one_line ? -1 : 2, ' ', true, Json::error_handler_t::replace));
}

void PrintResult(bool json, const Json& value, const std::string& sentence) {
  json ? PrintJson(value) : fmt::print("{}\n", sentence);
}

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    const bool is_marked = heading.starts_with('>') || heading.starts_with('~');
    marks_ += is_marked ? heading.front() : ' ';
    if (is_marked) heading.erase(0, 1);
  }
  Add(std::move(headings));
}

std::string Table::Render(size_t columns) const {
  constexpr size_t kGap = 2;
  constexpr size_t kShortestName = 6;
  std::vector<size_t> widths(marks_.size());
  for (const std::vector<std::string>& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], WidthOf(row[i]));
  }
  while (std::accumulate(widths.begin(), widths.end(), kGap * (widths.size() - 1)) > columns) {
    size_t* widest = nullptr;
    for (size_t i = 0; i < widths.size(); ++i) {
      if (marks_[i] == '~' && widths[i] > (widest != nullptr ? *widest : kShortestName))
        widest = &widths[i];
    }
    if (widest == nullptr) break;
    --*widest;
  }

  std::string text;
  for (const std::vector<std::string>& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = EndOf(row[i], widths[i]);
      const std::string padding(widths[i] - WidthOf(cell), ' ');
      text += (marks_[i] == '>' ? padding + cell : cell + padding) + std::string(kGap, ' ');
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  text.pop_back();
  return text;
}

std::string WordFor(const std::string& enum_name) {
  return enum_name.empty() ? "?" : absl::AsciiStrToLower(enum_name.substr(enum_name.find('_') + 1));
}

std::string Percent(uint64_t part, uint64_t whole) {
  if (whole == 0) return "-";
  return fmt::format("{:.1f}%", 100.0 * static_cast<double>(part) / static_cast<double>(whole));
}

std::string Number(uint64_t number) { return fmt::format("{}", fmt::group_digits(number)); }

std::string Counted(uint64_t count, const std::string& noun) {
  return fmt::format("{} {}{}", Number(count), noun, count == 1 ? "" : "s");
}

std::string Age(uint64_t seconds) {
  const uint64_t minutes = seconds / 60;
  const uint64_t hours = minutes / 60;
  if (hours >= 24) return fmt::format("{}d{:02}h", hours / 24, hours % 24);
  if (hours > 0) return fmt::format("{}h{:02}m", hours, minutes % 60);
  if (minutes > 0) return fmt::format("{}m{:02}s", minutes, seconds % 60);
  return fmt::format("{}s", seconds);
}

}  // namespace kvdepot::cli
