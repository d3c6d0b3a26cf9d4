#include "server/config/keys.h"

#include <absl/strings/numbers.h>

namespace kvdepot::config {
namespace {

constexpr size_t kShortestToken = 16;
constexpr size_t kShortestKey = 32;

absl::StatusOr<std::string> ReadSocket(const Value& value) {
  KVD_ASSIGN_OR_RETURN(std::string path, value.AsPath());
  KVD_RETURN_IF_ERROR(UnixAddress(AdminSocketPath(path)).status());
  return path;
}

absl::StatusOr<uint64_t> ReadSegmentSize(const Value& value) {
  constexpr uint64_t kHugePage = 2 * kMiB;
  KVD_ASSIGN_OR_RETURN(const uint64_t bytes, ReadSize(value, kHugePage));
  return bytes - bytes % kHugePage;
}

absl::StatusOr<std::string> ReadText(const Value& value) { return value.text(); }

absl::StatusOr<std::string> ReadGpu(const Value& value) {
  if (value.text() == "all" || value.text().starts_with("GPU-")) return value.text();
  return InvalidArgument("{} is not a GPU; give a UUID from `nvidia-smi -L`, or all",
                         Quote(value.text()));
}

std::vector<Setting> WithSecretFiles(const std::vector<Setting>& settings) {
  std::vector<Setting> all;
  for (const Setting& setting : settings) {
    all.push_back(setting);
    if (setting.form == Setting::Form::kSecret) all.push_back(FileOf(setting));
  }
  return all;
}

}  // namespace

absl::StatusOr<uint64_t> ReadPoolSize(const Value& value) {
  std::string_view text = value.text();
  if (!text.ends_with('%')) return ReadSize(value, kMiB);
  text.remove_suffix(1);
  double percent = 0;
  if (!absl::SimpleAtod(std::string(text), &percent) || !(percent > 0 && percent < 100)) {
    return InvalidArgument("{} is not a share above 0% and below 100%; write it like 40% or 12.5%",
                           Quote(value.text()));
  }
  const auto bytes = static_cast<double>(memory::FindHostLimit().bytes) * percent / 100;
  return std::max<uint64_t>(static_cast<uint64_t>(bytes) / kMiB, 1) * kMiB;
}

const std::vector<std::string>& LogLevelNames() {
  static const std::vector<std::string> kNames = {"debug", "info", "warning", "error"};
  return kNames;
}

namespace {

std::vector<Setting> KeysOfPools(Settings& settings) {
  depot::Options& depot = settings.depot;
  return {
      Plain({"socket", "Where workers find the daemon"}, settings.socket, ReadSocket,
            std::identity()),
      Plain({"host_pool.size", "The cache's capacity: a size, or a share of memory such as 40%"},
            depot.host_pool_bytes, ReadPoolSize, ShowSize),
      Path({"host_pool.path", "A folder on tmpfs or hugetlbfs, where the pool outlasts the daemon"},
           depot.host_pool_path),
      Plain({"host_pool.segment_size", "How much is touched and pinned at a time"},
            depot.host_segment_bytes, ReadSegmentSize, ShowSize),
      Count({"host_pool.max_objects", "Bounds the index; one for each 16 KiB of the pool if unset"},
            depot.max_objects, 1, UINT32_MAX),
      Choice({"host_pool.eviction", "The eviction policy: adaptive or lru"}, depot.eviction,
             cache::PolicyNames()),
      Size({"gpu_pool.staging_size", "Staging memory on each GPU in use"},
           depot.transfer.gpu_staging_bytes, 8 * kMiB),
      Size({"gpu_pool.cache_size", "A cache of recent objects on each GPU; 0 for none"},
           depot.transfer.gpu_cache_bytes, 0),
      List({"gpu_pool.reserve", "GPUs to take memory on at start: UUIDs, or all"},
           settings.reserved_gpus, ReadGpu, std::identity()),
      Duration({"lease_time", "How long a hit is kept for its load"}, depot.lease_time,
               absl::Hours(1)),
      Age({"max_age", "How long after its store an object may hit, in any tier"}, depot.max_age),
      Choice({"transfer.path", "How pages cross PCIe: auto, direct or staged"}, depot.transfer.path,
             {"auto", "direct", "staged"}),
      Choice({"transfer.codec",
              "Whether bfloat16 is compressed: none, lossless, or auto for when it pays"},
             depot.transfer.codec, transfer::CodecNames()),
      Count({"transfer.cpu_threads", "Threads that copy for workers without a GPU"},
            depot.transfer.cpu_threads, 1, 256),
  };
}

std::vector<Setting> KeysOfTiers(Settings& settings) {
  depot::Options& depot = settings.depot;
  return {
      List({"disk.path", "A folder for the disk tier, or one on each drive"}, depot.disk_paths,
           std::mem_fn(&Value::AsPath), std::identity()),
      Size({"disk.size", "How much each folder takes"}, depot.disk.bytes, kMiB),
      Size({"disk.daily_writes", "How much each folder may write in a day; 0 for no limit"},
           depot.disk.write_bytes_per_day, 0),
      Choice({"disk.io", "auto, or fallback for neither io_uring nor direct I/O"}, depot.disk.io,
             {"auto", "fallback"}),
      List({"cluster.addresses", "Valkey or Redis servers for the cluster tier"},
           depot.cluster.addresses, ReadText, std::identity()),
      Path({"cluster.helper", "Instead of those, the socket of a helper for Mooncake Store or S3"},
           depot.cluster.helper),
      Plain({"cluster.user", "Who to log in as"}, depot.cluster.user, ReadText, std::identity()),
      Secret({"cluster.password", "the password of that user"}, depot.cluster.password, 1),
      Plain({"cluster.key_prefix", "Daemons share only under one prefix"}, depot.cluster.key_prefix,
            ReadText, std::identity()),
      Duration({"cluster.expiry", "How long an unused object stays"}, depot.cluster.expiry,
               absl::Hours(24 * 365)),
      Duration({"cluster.timeout", "A server that is silent so long is down"},
               depot.cluster.timeout, absl::Seconds(5)),
      Choice({"cluster.tls", "Whether Valkey or Redis is reached over TLS: true or false"},
             depot.cluster.tls.mode, {"false", "true"}),
      Path({"cluster.ca", "Who must have signed the servers' certificates; the system's if unset"},
           depot.cluster.tls.ca_path),
      Plain({"cluster.server_name", "The name in those certificates; each server's host if unset"},
            depot.cluster.tls.server_name, ReadText, std::identity()),
      Path({"cluster.certificate", "A certificate chain, for servers that verify their clients"},
           depot.cluster.tls.certificate_path),
      Path({"cluster.key", "The private key of that certificate"}, depot.cluster.tls.key_path),
      Secret({"encryption.key", "the key that encrypts records on disk and in the cluster"},
             depot.encryption.key, kShortestKey),
      Choice({"encryption.plain_records", "Where unencrypted records still hit: disk, all or none"},
             depot.encryption.plain_records, {"disk", "all", "none"}),
      Duration({"fetch_timeout", "How long a lookup may wait for the lower tiers"},
               depot.fetch_timeout, absl::Minutes(1)),
      Duration({"flush_timeout", "How long a stop may write to the lower tiers"},
               depot.flush_timeout, absl::Hours(1)),
  };
}

std::vector<Setting> KeysOfService(Settings& settings) {
  Access& access = settings.access;
  Tcp& tcp = settings.tcp;
  return {
      Group({"access.group", "A group whose users may attach workers"}, access.group),
      Group({"access.admin_group", "A group whose users may use the admin socket"},
            access.admin_group),
      Secret({"access.admin_token", "the token that admin calls need to change anything"},
             access.admin_token, kShortestToken),
      Listener({"tcp.admin", "Where else to serve admin calls and events"}, tcp.admin),
      Listener({"tcp.metrics", "Where to serve Prometheus metrics"}, tcp.metrics),
      Secret({"tcp.token", "the token that every call over TCP needs"}, tcp.token, kShortestToken),
      TextFile({"tcp.certificate", "The daemon's TLS certificate chain"}, tcp.certificate),
      TextFile({"tcp.key", "The private key of that certificate"}, tcp.key),
      TextFile({"tcp.client_ca", "Who must have signed each client's certificate"}, tcp.client_ca),
      Choice({"log.level", "debug, info, warning or error"}, settings.log_level, LogLevelNames()),
      Choice({"log.format", "text or json"}, settings.log_format, {"text", "json"}),
  };
}

}  // namespace

std::vector<Setting> KeysOf(Settings& settings) {
  std::vector<Setting> all;
  for (const auto keys_of : {KeysOfPools, KeysOfTiers, KeysOfService}) {
    std::ranges::move(keys_of(settings), std::back_inserter(all));
  }
  return WithSecretFiles(all);
}

std::vector<Setting> KeysOf(const std::string& tenant_name, Tenant& tenant) {
  const std::string prefix = "tenants." + tenant_name + ".";
  return WithSecretFiles({
      Size({prefix + "quota"}, tenant.quota_bytes, kKiB),
      Size({prefix + "disk_quota"}, tenant.disk_quota_bytes, kKiB),
      Age({prefix + "max_age"}, tenant.max_age),
      Users({prefix + "users"}, tenant.users),
      Secret({prefix + "token"}, tenant.token, kShortestToken),
  });
}

std::vector<Setting> AllKeysOf(Settings& settings) {
  std::vector<Setting> all = KeysOf(settings);
  for (auto& [name, tenant] : settings.tenants) {
    std::ranges::move(KeysOf(name, tenant), std::back_inserter(all));
  }
  return all;
}

std::vector<ShownSetting> Show(Settings settings) {
  settings.depot.max_objects = settings.depot.budget().max_objects;
  std::vector<ShownSetting> shown;
  for (const Setting& setting : AllKeysOf(settings)) {
    const std::string& origin = settings.origins[setting.key];
    if (setting.form != Setting::Form::kSecretFile) {
      shown.push_back({setting.key, setting.show(), origin});
    } else if (!origin.empty()) {
      shown.back().origin = origin;
    }
  }
  return shown;
}

}  // namespace kvdepot::config
