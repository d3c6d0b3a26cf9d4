#include "server/config/reload.h"

#include <set>

#include "server/config/keys.h"
#include "server/config/tcp_checks.h"

namespace kvdepot::config {
namespace {

std::set<std::pair<std::string, std::string>> ValuesOf(Settings& settings) {
  std::set<std::pair<std::string, std::string>> values;
  for (const Setting& setting : AllKeysOf(settings)) {
    if (setting.form == Setting::Form::kSecretFile) continue;
    const std::string value = setting.show() + setting.hidden();
    if (!value.empty()) values.emplace(setting.key, value);
  }
  for (const auto& [name, tenant] : settings.tenants) values.emplace("tenants." + name, "");
  return values;
}

}  // namespace

std::vector<std::string> Differences(Settings first, Settings second) {
  std::vector<std::pair<std::string, std::string>> differing;
  std::ranges::set_symmetric_difference(ValuesOf(first), ValuesOf(second),
                                        std::back_inserter(differing));
  std::set<std::string> keys;
  for (const auto& [key, value] : differing) keys.insert(key);
  return {keys.begin(), keys.end()};
}

absl::StatusOr<Settings> WithReloadable(Settings current, const Settings& fresh) {
  const std::map<std::string, std::string> old_origins =
      std::exchange(current.origins, fresh.origins);
  current.tenants = fresh.tenants;
  current.access.admin_token = fresh.access.admin_token;
  current.tcp.token = fresh.tcp.token;
  current.tcp.certificate = fresh.tcp.certificate;
  current.tcp.key = fresh.tcp.key;
  current.tcp.client_ca = fresh.tcp.client_ca;
  current.depot.lease_time = fresh.depot.lease_time;
  current.depot.max_age = fresh.depot.max_age;
  current.depot.fetch_timeout = fresh.depot.fetch_timeout;
  current.depot.flush_timeout = fresh.depot.flush_timeout;
  current.log_level = fresh.log_level;

  for (const std::string& key : Differences(current, fresh)) {
    for (const std::string& name : {key, key + "_file"}) {
      const auto origin = old_origins.find(name);
      current.origins[name] = origin == old_origins.end() ? "" : origin->second;
    }
  }
  // The listeners stay where they are, and must stay as well protected.
  KVD_RETURN_IF_ERROR(CheckTcp(current));
  return current;
}

}  // namespace kvdepot::config
