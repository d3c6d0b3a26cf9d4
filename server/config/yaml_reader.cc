#include "server/config/yaml_reader.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <yaml-cpp/yaml.h>

#include <numeric>
#include <span>

#include "server/config/keys.h"
#include "server/config/yaml_documents.h"

namespace kvdepot::config {
namespace {

constexpr size_t kMostTenants = 1024;
constexpr size_t kLongestList = 64;

using Keys = std::span<const Setting>;

// A no-break space, or another that comes with text pasted from a web page, is no space to YAML. It
// may be meant in quotes, and does no harm in a comment.
std::optional<std::string> PastedSpaceIn(std::string_view line) {
  constexpr std::array<std::pair<std::string_view, const char*>, 7> kSpaces = {
      {{"\u00A0", "a no-break space (U+00A0)"},
       {"\u2007", "a no-break space (U+2007)"},
       {"\u202F", "a no-break space (U+202F)"},
       {"\u2003", "an em space (U+2003)"},
       {"\u2009", "a thin space (U+2009)"},
       {"\u200B", "a zero-width space (U+200B)"},
       {"\u3000", "a wide space (U+3000)"}}};
  char quote = '\0';
  for (size_t i = 0; i < line.size(); ++i) {
    const bool starts_word = i == 0 || std::string_view(" \t[{,").find(line[i - 1]) != line.npos;
    if (quote != '\0') {
      if (line[i] == quote) quote = '\0';
    } else if (starts_word && (line[i] == '"' || line[i] == '\'')) {
      quote = line[i];
    } else if (starts_word && line[i] == '#') {
      break;
    } else {
      for (const auto& [space, name] : kSpaces) {
        if (line.substr(i).starts_with(space)) return name;
      }
    }
  }
  return std::nullopt;
}

absl::Status Unknown(Keys keys, const std::string& name, const YAML::Node& value) {
  const bool has_keys = value.IsMap() && value.size() > 0;
  const std::string meant = absl::AsciiStrToLower(
      (has_keys ? name + "." + value.begin()->first.Scalar() : name).substr(0, 200));
  // A key that is right but for its section has lost its indentation.
  const auto distance = [&](const Setting& setting) {
    return setting.key.ends_with("." + meant) ? 0 : EditDistance(meant, setting.key);
  };
  const bool means_tenants =
      EditDistance(absl::AsciiStrToLower(name.substr(0, 200)), "tenants") <= 2;
  return InvalidArgument(
      "{} is not a setting; did you mean {}?", Quote(name),
      means_tenants ? "tenants" : Printable(std::ranges::min_element(keys, {}, distance)->key));
}

// The first setting under `prefix`, or null.
const Setting* FirstUnder(Keys keys, const std::string& prefix) {
  const auto found = std::ranges::find_if(
      keys, [&](const Setting& setting) { return setting.key.starts_with(prefix); });
  return found == keys.end() ? nullptr : &*found;
}

// NOLINTBEGIN(misc-no-recursion): only into known sections, so as deep as the keys.
class Reader {
 public:
  Reader(const std::string& path, Settings& settings) : path_(path), settings_(settings) {}

  absl::Status Read(const std::string& text) {
    const std::vector<Setting> keys = KeysOf(settings_);
    YAML::Mark mark;
    for (const absl::string_view line :
         absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n')) {
      if (const std::optional<std::string> space = PastedSpaceIn({line.data(), line.size()})) {
        return At(mark,
                  InvalidArgument("it has {}; replace that with a plain one, or quote the value",
                                  *space));
      }
      ++mark.line;
    }
    try {
      for (const YAML::Node& document : LoadDocuments(text)) {
        KVD_RETURN_IF_ERROR(ReadSection(keys, document, ""));
      }
    } catch (const YAML::Exception& error) {
      return At(
          error.mark,
          InvalidArgument(
              "this is not valid YAML: {}; check the indentation (spaces, not tabs) and the quotes",
              Quote(error.msg)));
    }
    return absl::OkStatus();
  }

 private:
  std::string Place(const YAML::Mark& mark) const {
    return fmt::format("{}, line {}", Quote(path_), mark.line + 1);
  }
  absl::Status At(const YAML::Mark& mark, const absl::Status& status) const {
    return Within(Place(mark), status);
  }

  absl::Status CheckIsNew(const std::string& name, const YAML::Mark& mark) {
    const auto [first, is_new] = lines_.emplace(name, mark.line + 1);
    if (is_new) return absl::OkStatus();
    return At(mark, InvalidArgument("{} is set twice, first on line {}; keep one", Quote(name),
                                    first->second));
  }

  absl::Status ReadSection(Keys keys, const YAML::Node& section, const std::string& prefix) {
    if (section.IsNull()) return absl::OkStatus();
    if (!section.IsMap()) {
      return At(section.Mark(), InvalidArgument("expected `key: value` lines, such as one for {}",
                                                Printable(FirstUnder(keys, prefix)->key)));
    }
    for (const auto& entry : section) {
      const std::string name = prefix + entry.first.Scalar();
      const YAML::Mark mark = entry.first.Mark();
      const auto setting = std::ranges::find(keys, name, &Setting::key);
      const bool is_file = setting != keys.end() && setting->form == Setting::Form::kSecretFile;
      KVD_RETURN_IF_ERROR(CheckIsNew(is_file ? std::prev(setting)->key : name, mark));
      if (setting != keys.end()) {
        KVD_RETURN_IF_ERROR(At(mark, ReadSetting(*setting, entry.second)));
        settings_.origins[name] = Place(mark);
      } else if (name == "tenants") {
        KVD_RETURN_IF_ERROR(ReadTenants(entry.second));
      } else if (FirstUnder(keys, name + ".") != nullptr) {
        KVD_RETURN_IF_ERROR(ReadSection(keys, entry.second, name + "."));
      } else {
        return At(mark, Unknown(keys, name, entry.second));
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadTenants(const YAML::Node& section) {
    if (section.IsNull()) return absl::OkStatus();
    if (!section.IsMap() || section.size() > kMostTenants) {
      return At(section.Mark(),
                InvalidArgument("expected up to {} tenants, each as `NAME:` above its settings",
                                kMostTenants));
    }
    for (const auto& entry : section) {
      const std::string& name = entry.first.Scalar();
      if (name.empty() || name.size() > limits::kNameBytes) {
        return At(entry.first.Mark(),
                  InvalidArgument("a tenant needs a name of 1 to {} bytes", limits::kNameBytes));
      }
      const std::string prefix = "tenants." + name + ".";
      KVD_RETURN_IF_ERROR(CheckIsNew("tenants." + name, entry.first.Mark()));
      KVD_RETURN_IF_ERROR(ReadSection(KeysOf(name, settings_.tenants[name]), entry.second, prefix));
    }
    return absl::OkStatus();
  }

  absl::Status ReadSetting(const Setting& setting, const YAML::Node& node) const {
    const std::string name = Printable(setting.key);
    const bool is_list = setting.form == Setting::Form::kList && node.IsSequence();
    if (is_list && node.size() > kLongestList) {
      return InvalidArgument("{} has {} items; the limit is {}", name, node.size(), kLongestList);
    }
    Value value{.folder = std::filesystem::path(path_).parent_path()};
    for (const YAML::Node& item :
         is_list ? std::vector<YAML::Node>(node.begin(), node.end()) : std::vector{node}) {
      if (!item.IsScalar()) return InvalidArgument("{} needs one plain value", name);
      value.items.push_back(item.Scalar());
    }
    return Within(name, setting.read(value));
  }

  const std::string& path_;
  Settings& settings_;
  std::map<std::string, int> lines_;  // Of the keys so far.
};
// NOLINTEND(misc-no-recursion)

}  // namespace

absl::Status ReadYaml(const File& file, Settings& settings) {
  // YAML also ends a line at a lone CR, but yaml-cpp would let a comment run on past it.
  return Reader(file.path, settings)
      .Read(absl::StrReplaceAll(file.text, {{"\r\n", "\n"}, {"\r", "\n"}}));
}

}  // namespace kvdepot::config
