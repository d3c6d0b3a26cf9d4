// How results are printed: aligned and in human units, or as JSON.

#pragma once

#include <google/protobuf/message.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace kvdepot::cli {

using Json = nlohmann::ordered_json;

// Every field under its name in the .proto file. Unlike protobuf's own mapping, this writes 64-bit
// numbers as numbers, which is what a script wants of a byte count, and bytes in hexadecimal.
Json ToJson(const google::protobuf::Message& message);

// In ASCII, so that no terminal obeys a worker's text. `one_line` is for an item of a stream.
void PrintJson(const Json& value, bool one_line = false);

// Prints the value as JSON, or else the sentence.
void PrintResult(bool json, const Json& value, const std::string& sentence);

class Table {
 public:
  // A heading that starts with '>' makes a column of numbers, which is aligned right. One
  // that starts with '~' makes a column of names, which may lose their beginnings.
  explicit Table(std::vector<std::string> headings);

  // Others' text must have gone through Printable.
  void Add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }
  // Without the end of the last line. It shortens names to fit so many columns.
  std::string Render(size_t columns = SIZE_MAX) const;

 private:
  std::string marks_;  // For each column: '>', '~' or a space.
  std::vector<std::vector<std::string>> rows_;
};

// "stored" for KIND_STORED, and "?" for a newer daemon's value, which has no name here.
std::string WordFor(const std::string& enum_name);
// "12.5%", or "-" of nothing.
std::string Percent(uint64_t part, uint64_t whole);
// "1,234,567".
std::string Number(uint64_t number);
// "1 worker", "2 workers".
std::string Counted(uint64_t count, const std::string& noun);
// "45s", "12m05s", "3h20m", "2d04h".
std::string Age(uint64_t seconds);
// Enough of a namespace's id to tell it from the others.
inline std::string ShortId(const std::string& id) { return id.substr(0, 8); }

}  // namespace kvdepot::cli
