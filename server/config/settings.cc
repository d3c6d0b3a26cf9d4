#include "server/config/settings.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <set>

#include "common/files.h"
#include "common/status.h"
#include "server/config/keys.h"
#include "server/config/tcp_checks.h"
#include "server/config/yaml_reader.h"
#include "server/tiers/tier.h"

namespace kvdepot::config {
namespace {

absl::Status CheckClusterTls(const Settings& settings) {
  const tiers::TlsOptions& tls = settings.depot.cluster.tls;
  for (const auto& [key, value] : {std::pair("cluster.ca", tls.ca_path),
                                   {"cluster.server_name", tls.server_name},
                                   {"cluster.certificate", tls.certificate_path},
                                   {"cluster.key", tls.key_path}}) {
    if (value.empty() || tls.mode == tiers::TlsOptions::Mode::kOn) continue;
    return settings.Refuse(key, "set cluster.tls to true too");
  }
  if (tls.certificate_path.empty() == tls.key_path.empty()) return absl::OkStatus();
  return tls.key_path.empty() ? settings.Refuse("cluster.certificate", "set cluster.key too")
                              : settings.Refuse("cluster.key", "set cluster.certificate too");
}

absl::Status CheckCluster(const Settings& settings) {
  if (!settings.depot.has_cluster()) return absl::OkStatus();
  const tiers::ClusterOptions& cluster = settings.depot.cluster;
  const bool has_tls = cluster.tls.mode == tiers::TlsOptions::Mode::kOn;
  if (!cluster.helper.empty() && (!cluster.addresses.empty() || !cluster.user.empty() ||
                                  !cluster.password.empty() || has_tls)) {
    return settings.Refuse("cluster.helper",
                           "the helper has its own options for its store, so leave out "
                           "cluster.addresses, cluster.user, cluster.password and cluster.tls");
  }
  // Opening connects to nothing.
  const auto check = [&](const char* key, const tiers::ClusterOptions& options) {
    const absl::Status status = tiers::OpenCluster(options).status();
    return status.ok() ? status : settings.Refuse(key, MessageOf(status));
  };
  tiers::ClusterOptions without_tls = cluster;
  without_tls.tls = {};
  KVD_RETURN_IF_ERROR(
      check(cluster.helper.empty() ? "cluster.addresses" : "cluster.helper", without_tls));
  return has_tls ? check("cluster.tls", cluster) : absl::OkStatus();
}

absl::Status CheckTiers(const Settings& settings) {
  const depot::Options& depot = settings.depot;
  if (depot.has_disk() != (depot.disk.bytes > 0)) {
    return depot.has_disk() ? settings.Refuse("disk.path", "set disk.size too")
                            : settings.Refuse("disk.size", "set disk.path too");
  }
  for (const auto& [name, tenant] : settings.tenants) {
    if (!tenant.disk_quota_bytes || depot.has_disk()) continue;
    return settings.Refuse("tenants." + name + ".disk_quota", "set disk.path too");
  }
  std::set<std::filesystem::path> folders;
  for (const std::string& path : depot.disk_paths) {
    if (folders.insert((std::filesystem::path(path) / "").lexically_normal()).second) continue;
    return settings.Refuse("disk.path", Quote(path) + " is there twice; name each folder once");
  }
  if (depot.encryption.key.empty() &&
      depot.encryption.plain_records == tiers::EncryptionOptions::PlainRecords::kNone) {
    return settings.Refuse("encryption.plain_records", "set encryption.key_file too");
  }
  KVD_RETURN_IF_ERROR(CheckClusterTls(settings));
  return CheckCluster(settings);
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
    // The name of an existing folder may have a comma.
    if (std::error_code error; setting.form == Setting::Form::kList &&
                               !std::filesystem::is_directory(given->second, error)) {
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
