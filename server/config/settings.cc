#include "server/config/settings.h"

#include <absl/strings/str_replace.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <set>

#include "common/status.h"
#include "common/text.h"
#include "server/config/keys.h"

namespace kvdepot::config {
namespace {

constexpr size_t kLargestFile = 256 * kKiB;

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

std::string NearestKey(const std::string& name) {
  const auto distance = [&](const auto& key) {
    return EditDistance(name.substr(0, 100), key.first);
  };
  return std::ranges::min_element(SettingKeys(), {}, distance)->first;
}

bool IsSection(const std::string& name) {
  const auto next = SettingKeys().lower_bound(name + ".");
  return next != SettingKeys().end() && next->first.starts_with(name + ".");
}

// Applies one file to the default settings.
class Reader {
 public:
  explicit Reader(const std::string& file_name) : file_name_(Quote(file_name)) {}

  absl::StatusOr<Settings> Read(const std::string& text) {
    try {
      const std::vector<YAML::Node> documents = YAML::LoadAll(text);
      for (const YAML::Node& document : documents) KVD_RETURN_IF_ERROR(ReadSection(document, ""));
    } catch (const YAML::Exception& error) {
      return At(error.mark, InvalidArgument("this is not valid YAML: {}; check the indentation "
                                            "(spaces, not tabs) and the quotes",
                                            Quote(error.msg)));
    }
    return settings_;
  }

 private:
  absl::Status At(const YAML::Mark& mark, const absl::Status& status) const {
    return Within(fmt::format("{}, line {}", file_name_, mark.line + 1), status);
  }

  // NOLINTNEXTLINE(misc-no-recursion): only into known sections, so as deep as the keys.
  absl::Status ReadSection(const YAML::Node& section, const std::string& prefix) {
    if (section.IsNull()) return absl::OkStatus();
    if (!section.IsMap()) {
      return At(section.Mark(), InvalidArgument("expected `key: value` lines, such as one for {}",
                                                SettingKeys().lower_bound(prefix)->first));
    }
    for (const auto& entry : section) {
      const std::string name = prefix + entry.first.Scalar();
      const YAML::Mark mark = entry.first.Mark();
      if (!seen_.insert(name).second) {
        return At(mark, InvalidArgument("{} is set twice; keep one", Quote(name)));
      }
      KVD_RETURN_IF_ERROR(IsSection(name) ? ReadSection(entry.second, name + ".")
                                          : At(mark, ReadSetting(name, entry.second)));
    }
    return absl::OkStatus();
  }

  absl::Status ReadSetting(const std::string& name, const YAML::Node& value) {
    const auto key = SettingKeys().find(name);
    if (key == SettingKeys().end()) {
      const bool has_keys = value.IsMap() && value.size() > 0;
      return InvalidArgument(
          "{} is not a setting; did you mean {}?", Quote(name),
          NearestKey(has_keys ? name + "." + value.begin()->first.Scalar() : name));
    }
    const bool is_list = key->second.takes_list && value.IsSequence();
    for (const YAML::Node& item :
         is_list ? std::vector<YAML::Node>(value.begin(), value.end()) : std::vector{value}) {
      if (!item.IsScalar()) return InvalidArgument("{} needs one plain value", name);
      KVD_RETURN_IF_ERROR(Within(name, key->second.apply(item.Scalar(), settings_)));
    }
    return absl::OkStatus();
  }

  const std::string file_name_;
  std::set<std::string> seen_;
  Settings settings_;
};

}  // namespace

absl::StatusOr<Settings> ParseSettings(const std::string& text, const std::string& file_name) {
  if (text.size() > kLargestFile) {
    return InvalidArgument("{} is larger than {}; it cannot be a settings file", Quote(file_name),
                           FormatBytes(kLargestFile));
  }
  // YAML also ends a line at a lone CR, but yaml-cpp would let a comment run on past it.
  return Reader(file_name).Read(absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}}));
}

absl::StatusOr<Settings> ReadSettings(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kLargestFile + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!file.is_open() || file.bad())
    return SystemError("cannot read the settings in " + Quote(path));
  text.resize(file.gcount());
  return ParseSettings(text, path);
}

}  // namespace kvdepot::config
