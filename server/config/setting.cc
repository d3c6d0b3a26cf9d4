#include "server/config/setting.h"

#include <absl/strings/numbers.h>
#include <arpa/inet.h>
#include <grp.h>
#include <pwd.h>

#include "common/files.h"

namespace kvdepot::config {
namespace {

// A user's or a group's id, from its number or its name.
template <typename Entry, auto kFind, auto kId>
absl::StatusOr<uint32_t> ReadId(const Value& value, const char* kind) {
  uint32_t id = 0;
  if (absl::SimpleAtoi(value.text(), &id) && id != UINT32_MAX) return id;
  Entry entry{};
  Entry* found = nullptr;
  std::vector<char> strings(64 * kKiB);
  kFind(value.text().c_str(), &entry, strings.data(), strings.size(), &found);
  if (found != nullptr) return found->*kId;
  return InvalidArgument("there is no {} {} here; create it, or give its number", kind,
                         Quote(value.text()));
}

absl::StatusOr<absl::Duration> ReadDuration(const Value& value, absl::Duration least,
                                            absl::Duration most) {
  KVD_ASSIGN_OR_RETURN(const absl::Duration time, ParseDuration(value.text()));
  if (time >= least && time <= most) return time;
  return InvalidArgument("{} is out of range; give from {} to {}", Quote(value.text()),
                         absl::FormatDuration(least), absl::FormatDuration(most));
}

std::string ShowId(uint32_t id) { return std::to_string(id); }

absl::StatusOr<Address> ReadAddress(const Value& value) {
  const std::string& text = value.text();
  const size_t colon = text.rfind(':');
  std::string host = colon == std::string::npos ? "localhost" : text.substr(0, colon);
  if (host == "localhost") host = "127.0.0.1";
  if (host.empty()) host = "0.0.0.0";

  uint32_t port = 0;
  if (absl::SimpleAtoi(text.substr(colon + 1), &port) && port <= UINT16_MAX) {
    if (in_addr ip{}; inet_pton(AF_INET, host.c_str(), &ip) == 1) {
      return Address{host, static_cast<uint16_t>(port), ntohl(ip.s_addr) >> 24 == IN_LOOPBACKNET};
    }
    const std::string inner = host.substr(1, host.size() - 2);
    if (in6_addr ip{}; host == "[" + inner + "]" && inet_pton(AF_INET6, inner.c_str(), &ip) == 1) {
      return Address{inner, static_cast<uint16_t>(port), IN6_IS_ADDR_LOOPBACK(&ip)};
    }
  }
  return InvalidArgument("{} is not an IP address and a port; write it like 127.0.0.1:7471",
                         Quote(text));
}

absl::StatusOr<File> ReadFile(const Value& value) {
  File file;
  KVD_ASSIGN_OR_RETURN(file.path, value.AsPath());
  KVD_ASSIGN_OR_RETURN(file.text, ReadSmallFile(file.path));
  return file;
}

}  // namespace

absl::StatusOr<std::string> Value::AsPath() const {
  if (text().empty() || text().find('\0') != std::string::npos) {
    return InvalidArgument("{} is not a path", Quote(text()));
  }
  const std::filesystem::path path = folder / text();
  const bool has_variable = text().find('$') != std::string::npos;
  // A folder that an earlier release has made under such a name stays in use.
  if (std::error_code error; (has_variable || text().starts_with('~')) && !exists(path, error)) {
    return InvalidArgument("{} {}, which only a shell knows; write the whole path", Quote(text()),
                           has_variable ? "has a $ variable" : "starts with ~");
  }
  return path.string();
}

absl::StatusOr<uint64_t> ReadSize(const Value& value, uint64_t least) {
  KVD_ASSIGN_OR_RETURN(const uint64_t bytes, ParseBytes(value.text()));
  // So few bytes mean that the unit is missing.
  if (bytes >= std::max(least, kKiB) || (bytes == 0 && least == 0)) return bytes;
  return InvalidArgument("{} is only {}; give at least {}, with its unit", Quote(value.text()),
                         FormatBytes(bytes), FormatBytes(std::max(least, kKiB)));
}

std::string ShowSize(uint64_t bytes) {
  const std::initializer_list<std::pair<uint64_t, const char*>> units = {
      {kKiB * kGiB, "TiB"}, {1'000'000'000'000, "TB"}, {kGiB, "GiB"}, {1'000'000'000, "GB"},
      {kMiB, "MiB"},        {1'000'000, "MB"},         {kKiB, "KiB"}};
  for (const auto& [size, unit] : units) {
    if (bytes > 0 && bytes % size == 0) return fmt::format("{} {}", bytes / size, unit);
  }
  return fmt::format("{} B", bytes);
}

absl::StatusOr<uint64_t> ReadCount(const Value& value, uint64_t least, uint64_t most) {
  uint64_t count = 0;
  if (absl::SimpleAtoi(value.text(), &count) && count >= least && count <= most) return count;
  return InvalidArgument("{} is not a whole number from {} to {}", Quote(value.text()), least,
                         most);
}

Setting Path(Name name, std::string& variable) {
  return Plain(std::move(name), variable, std::mem_fn(&Value::AsPath), std::identity());
}

Setting Duration(Name name, std::chrono::milliseconds& variable, absl::Duration most) {
  const auto parse = [most](const Value& value) -> absl::StatusOr<std::chrono::milliseconds> {
    KVD_ASSIGN_OR_RETURN(const absl::Duration time,
                         ReadDuration(value, absl::Milliseconds(1), most));
    return absl::ToChronoMilliseconds(time);
  };
  return Plain(std::move(name), variable, parse, [](std::chrono::milliseconds time) {
    return absl::FormatDuration(absl::FromChrono(time));
  });
}

Setting Age(Name name, std::optional<absl::Duration>& variable) {
  const auto parse = [](const Value& value) {
    return ReadDuration(value, absl::Seconds(1), absl::Hours(24 * 3650));
  };
  return Plain(std::move(name), variable, parse, absl::FormatDuration);
}

Setting Group(Name name, std::optional<gid_t>& variable) {
  const auto parse = [](const Value& value) {
    return ReadId<group, getgrnam_r, &group::gr_gid>(value, "group");
  };
  return Plain(std::move(name), variable, parse, ShowId);
}

Setting Users(Name name, std::vector<uid_t>& variable) {
  const auto parse = [](const Value& value) {
    return ReadId<passwd, getpwnam_r, &passwd::pw_uid>(value, "user");
  };
  Setting setting = List(std::move(name), variable, parse, ShowId);
  setting.read = [read = setting.read](const Value& value) {
    return value.items.empty() ? InvalidArgument("the list is empty; name a user, or leave it out")
                               : read(value);
  };
  return setting;
}

Setting Listener(Name name, std::optional<Address>& variable) {
  return Plain(std::move(name), variable, ReadAddress, std::mem_fn(&Address::text));
}

Setting TextFile(Name name, std::optional<File>& variable) {
  Setting setting = Plain(std::move(name), variable, ReadFile, std::mem_fn(&File::path));
  setting.hidden = [&variable] { return variable ? variable->text : ""; };
  return setting;
}

Setting Secret(Name name, std::string& variable, size_t least_length) {
  const auto parse = [least_length](const Value& value) -> absl::StatusOr<std::string> {
    const std::string& text = value.text();
    if (text.size() >= least_length && text.size() <= limits::kNameBytes &&
        std::ranges::all_of(text, absl::ascii_isprint)) {
      return text;
    }
    return InvalidArgument(
        "it must be from {} to {} printable ASCII characters; `openssl rand -hex 16` makes one",
        least_length, limits::kNameBytes);
  };
  Setting setting = Plain(std::move(name), variable, parse, [](const std::string& secret) {
    return secret.empty() ? "" : "(hidden)";
  });
  setting.form = Setting::Form::kSecret;
  setting.hidden = [&variable] { return variable; };
  return setting;
}

Setting FileOf(const Setting& secret) {
  const auto read = [read_secret = secret.read](const Value& value) -> absl::Status {
    KVD_ASSIGN_OR_RETURN(const std::string path, value.AsPath());
    KVD_ASSIGN_OR_RETURN(const std::string text, ReadSecretFile(path));
    return Within("the text of " + Quote(path), read_secret({{text}}));
  };
  return {secret.key + "_file", "A file with " + secret.help, read, secret.show,
          Setting::Form::kSecretFile};
}

}  // namespace kvdepot::config
