#include "server/config/settings.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/files.h"
#include "common/status.h"
#include "server/config/keys.h"
#include "server/config/tcp_checks.h"
#include "server/config/yaml_reader.h"
#include "server/tiers/tier.h"

namespace kvdepot::config {
namespace {

absl::Status CheckTiers(const Settings& settings) {
  const depot::Options& depot = settings.depot;
  if (depot.has_disk() != (depot.disk.bytes > 0)) {
    return depot.has_disk() ? settings.Refuse("disk.path", "set disk.size too")
                            : settings.Refuse("disk.size", "set disk.path too");
  }
  // This connects to nothing.
  const absl::Status cluster =
      depot.has_cluster() ? tiers::OpenCluster(depot.cluster).status() : absl::OkStatus();
  return cluster.ok() ? cluster : settings.Refuse("cluster.addresses", MessageOf(cluster));
}

}  // namespace

absl::Status Settings::Refuse(const std::string& key, const std::string& cause) const {
  return InvalidArgument("{}: {}: {}", origins.at(key), key, cause);
}

std::string Address::text() const {
  const bool is_ipv6 = host.find(':') != std::string::npos;
  return fmt::format("{}:{}", is_ipv6 ? "[" + host + "]" : host, port);
}

absl::StatusOr<Settings> ReadSettings(const std::optional<std::string>& path,
                                      const Overrides& overrides) {
  Settings settings;
  if (path) {
    KVD_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(*path));
    KVD_RETURN_IF_ERROR(ReadYaml({*path, text}, settings));
  }
  for (const Setting& setting : KeysOf(settings)) {
    const auto given = overrides.find(setting.key);
    if (given == overrides.end()) continue;
    Value value{.items = {given->second}};
    if (setting.form == Setting::Form::kList) {
      value.items = absl::StrSplit(given->second, ',', absl::SkipEmpty());
    }
    KVD_RETURN_IF_ERROR(Within(FlagOf(setting.key), setting.read(value)));
    settings.origins[setting.key] = FlagOf(setting.key);
  }
  KVD_RETURN_IF_ERROR(CheckTcp(settings));
  KVD_RETURN_IF_ERROR(CheckTiers(settings));
  return settings;
}

std::string FlagOf(const std::string& key) {
  return "--" + absl::StrReplaceAll(key, {{".", "-"}, {"_", "-"}});
}

}  // namespace kvdepot::config
