// Settings. The input is the text of a file, and then flags as KEY=VALUE, each after a zero byte.

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "common/files.h"
#include "server/config/keys.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

constexpr const char* kSettingsPath = "settings.yaml";
constexpr const char* kSecretInFile = "a-secret-from-a-file";
std::string settings_text;

}  // namespace

// The linker puts these two in the place of those in common/files.h, so no path is ever opened.
absl::StatusOr<std::string> PretendFile(const std::string& path) asm("__wrap_" KVDEPOT_READ_FILE);
absl::StatusOr<std::string> PretendFile(const std::string& path) {
  return path == kSettingsPath ? settings_text : "not a certificate";
}
absl::StatusOr<std::string> PretendSecret(const std::string&) asm("__wrap_" KVDEPOT_READ_SECRET);
absl::StatusOr<std::string> PretendSecret(const std::string& /*path*/) { return kSecretInFile; }

namespace {

void CheckRefusal(const absl::Status& status) {
  const std::string message(status.message());
  KVD_REQUIRE(absl::IsInvalidArgument(status));
  KVD_REQUIRE(message.starts_with("\"settings.yaml\", line ") || message.starts_with("--"));
  KVD_REQUIRE(std::ranges::none_of(message, absl::ascii_iscntrl));
}

void CheckAccepted(config::Settings& settings, const std::string& input) {
  for (const auto& address : {settings.tcp.admin, settings.tcp.metrics}) {
    KVD_REQUIRE(!address || address->loopback);  // There is no certificate to be had.
  }
  KVD_REQUIRE(settings.depot.has_disk() == (settings.depot.disk.bytes > 0));
  for (const config::ShownSetting& shown : config::Show(settings)) {
    KVD_REQUIRE(shown.value != kSecretInFile || absl::StrContains(input, kSecretInFile));
  }
  // What is shown can be given back, and then means the same.
  for (const config::Setting& setting : config::KeysOf(settings)) {
    if (setting.form != config::Setting::Form::kPlain || !settings.origins.contains(setting.key)) {
      continue;
    }
    const std::string shown = setting.show();
    KVD_REQUIRE(setting.read({{shown}}));
    KVD_REQUIRE(setting.show() == shown);
  }
}

bool RunSettings(std::string_view input) {
  KVD_REQUIRE(ReadSmallFile("").ok() && ReadSecretFile("").ok());  // The stand-ins are in place.
  const std::vector<std::string> parts = absl::StrSplit(std::string(input), '\0');
  settings_text = parts.front();
  config::Overrides flags;
  for (const std::string& flag : std::span(parts).subspan(1)) {
    flags.insert(
        std::pair<std::string, std::string>(absl::StrSplit(flag, absl::MaxSplits('=', 1))));
  }
  absl::StatusOr<config::Settings> settings = config::ReadSettings(kSettingsPath, flags);
  settings.ok() ? CheckAccepted(*settings, std::string(input)) : CheckRefusal(settings.status());
  return settings.ok();
}

std::vector<std::string> SettingsSeeds() {
  using std::string_literals::operator""s;
  std::vector<std::string> seeds = {
      "host_pool:\n  size: 1.5GiB\n  eviction: lru\ngpu_pool: {reserve: [all]}\n",
      "disk:\n  path: folder\n  size: 1TB\n\0cluster.addresses=cache.example:6379,[::1]:7000"s,
      "tenants:\n  a: &a\n    quota: 1G\n    users: [0, root]\n    token_file: t\n  b: *a\n",
      "access: {group: 0, admin_token: 0123456789abcdef}\n---\ncluster: {password_file: p}\n",
      "tcp:\n  admin: '[::1]:7471'\n  metrics: 9471\n\0log.level=debug\0lease_time=1m 30s"s};
  config::Settings defaults;
  for (const config::Setting& setting : config::KeysOf(defaults)) {
    const std::string value = setting.show();
    if (value.empty() || setting.key == "disk.size") continue;
    seeds.push_back(setting.key + ": " + value);
  }
  return seeds;
}

}  // namespace

Target SettingsTarget() { return {"settings", RunSettings, SettingsSeeds}; }

}  // namespace kvdepot::fuzz
