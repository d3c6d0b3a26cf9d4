// The kinds of setting. Each function here ties a key to a variable, which must outlive the result.

#pragma once

#include <absl/status/statusor.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include <filesystem>
#include <functional>

#include "common/status.h"
#include "common/text.h"
#include "server/config/settings.h"

namespace kvdepot::config {

// What a line or a flag says.
struct Value {
  std::vector<std::string> items;  // One, unless the setting is a list.
  std::filesystem::path folder;    // Where a relative path starts.

  const std::string& text() const { return items.front(); }
  absl::StatusOr<std::string> AsPath() const;
};

struct Setting {
  enum class Form {
    kPlain,
    kList,
    kSecret,      // Has no flag, since any user can read a command line.
    kSecretFile,  // The same secret, under the key KEY_file.
  };

  std::string key;
  std::string help;
  std::function<absl::Status(const Value&)> read;  // Checks the value, and applies it.
  std::function<std::string()> show;               // Empty if it is unset.
  Form form = Form::kPlain;
  // The part of the value that is never shown: a secret, or the text of a file.
  std::function<std::string()> hidden = [] { return ""; };
};

// What names a setting, and explains it in a line.
struct Name {
  std::string key;
  std::string help;
};

// Reads with parse(text), which returns a StatusOr, and shows with format(value).
template <typename T, typename Parse, typename Format>
Setting Plain(Name name, T& variable, Parse parse, Format format) {
  return {std::move(name.key), std::move(name.help),
          [&variable, parse](const Value& value) -> absl::Status {
            KVD_ASSIGN_OR_RETURN(variable, parse(value));
            return absl::OkStatus();
          },
          [&variable, format]() -> std::string {
            if constexpr (requires { variable.has_value(); }) {
              return variable ? format(*variable) : "";
            } else {
              return format(variable);
            }
          }};
}

// The same for each item of a list.
template <typename T, typename Parse, typename Format>
Setting List(Name name, std::vector<T>& variable, Parse parse, Format format) {
  return {std::move(name.key), std::move(name.help),
          [&variable, parse](const Value& value) -> absl::Status {
            variable.clear();
            for (const std::string& item : value.items) {
              KVD_ASSIGN_OR_RETURN(variable.emplace_back(), parse(Value{{item}, value.folder}));
            }
            return absl::OkStatus();
          },
          [&variable, format] {
            return absl::StrJoin(variable, ", ",
                                 [&](std::string* out, const T& item) { *out += format(item); });
          },
          Setting::Form::kList};
}

absl::StatusOr<uint64_t> ReadSize(const Value& value, uint64_t least);
std::string ShowSize(uint64_t bytes);  // Exactly, in the largest unit that divides it.
absl::StatusOr<uint64_t> ReadCount(const Value& value, uint64_t least, uint64_t most);

template <typename T>
Setting Size(Name name, T& variable, uint64_t least) {
  return Plain(
      std::move(name), variable, [least](const Value& value) { return ReadSize(value, least); },
      ShowSize);
}

template <typename T>
Setting Count(Name name, T& variable, uint64_t least, uint64_t most) {
  return Plain(
      std::move(name), variable, [=](const Value& value) { return ReadCount(value, least, most); },
      [](uint64_t count) { return std::to_string(count); });
}

// `choices` names the enum's values in order. Case does not matter.
template <typename Enum>
Setting Choice(Name name, Enum& variable, const std::vector<std::string>& choices) {
  const auto parse = [choices](const Value& value) -> absl::StatusOr<Enum> {
    const auto found = std::ranges::find(choices, absl::AsciiStrToLower(value.text()));
    if (found != choices.end()) return static_cast<Enum>(found - choices.begin());
    return InvalidArgument("{} is not {} or {}", Quote(value.text()),
                           absl::StrJoin(choices.begin(), choices.end() - 1, ", "), choices.back());
  };
  return Plain(std::move(name), variable, parse,
               [choices](Enum choice) { return choices[static_cast<size_t>(choice)]; });
}

Setting Path(Name name, std::string& variable);
Setting Duration(Name name, std::chrono::milliseconds& variable, absl::Duration most);
Setting Age(Name name, std::optional<absl::Duration>& variable);
Setting Group(Name name, std::optional<gid_t>& variable);
Setting Users(Name name, std::vector<uid_t>& variable);
Setting Listener(Name name, std::optional<Address>& variable);
Setting TextFile(Name name, std::optional<File>& variable);

// A secret comes under two keys, of which a file may set one. No error or report shows it.
Setting Secret(Name name, std::string& variable, size_t least_length);
Setting FileOf(const Setting& secret);

}  // namespace kvdepot::config
