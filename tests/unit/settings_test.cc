#include "server/config/settings.h"

#include "client/harness/private_daemon.h"
#include "common/files.h"
#include "server/config/keys.h"
#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

absl::StatusOr<config::Settings> Parse(const std::string& text,
                                       const config::Overrides& flags = {}) {
  const auto scratch = Must(harness::PrivateDaemon::Create(text));
  return config::ReadSettings(scratch->folder() / "settings.yaml", flags);
}

std::map<std::string, std::string> ValuesOf(const config::Settings& settings) {
  std::map<std::string, std::string> values;
  for (const config::ShownSetting& shown : config::Show(settings)) values[shown.key] = shown.value;
  return values;
}

TEST(CliSettings, SizesAreReadAsPeopleWriteThem) {
  for (const char* text :
       {"64GiB", "64 Gi", "64g", " 64 gib ", "65536M", "68719476736", "0.0625TiB"}) {
    EXPECT_EQ(Must(ParseBytes(text)), 64 * kGiB) << text;
  }
  EXPECT_EQ(Must(ParseBytes("64 GB")), 64'000'000'000);
  EXPECT_EQ(Must(ParseBytes("1.5g")), 1536 * kMiB);
  for (const char* text :
       {"", "GiB", "-1G", "1,5G", "1e3", "1 2G", "1.2.3", "64 GiBs", "9999999999T"}) {
    EXPECT_THAT(ParseBytes(text), FailsWith(StatusCode::kInvalidArgument, "is not a size")) << text;
  }
}

TEST(CliSettings, DurationsMayHaveDaysAndWeeks) {
  for (const char* text : {"7d", "7 days", "1w", "6d24h", "0.5w3.5d", "168 hours", "10080min"}) {
    EXPECT_EQ(Must(ParseDuration(text)), absl::Hours(168)) << text;
  }
  for (const char* text : {"d", "7", "0d", "-1d", "1d-1h", "7dd", "1h1d", "7 daze"}) {
    EXPECT_THAT(ParseDuration(text), FailsWith(StatusCode::kInvalidArgument, "or 7d")) << text;
  }
  EXPECT_EQ(ValuesOf(Must(Parse(
                "cluster.expiry: 7d # no\u00A0harm\ncluster.user: 'a\u00A0b'")))["cluster.expiry"],
            "168h");
}

TEST(CliSettings, ThePoolMayBeAShareOfTheMemory) {
  const auto limit = static_cast<double>(memory::FindHostLimit().bytes);
  const auto bytes_of = [](const absl::StatusOr<config::Settings>& settings) {
    return static_cast<double>(Must(settings).depot.host_pool_bytes);
  };
  EXPECT_NEAR(bytes_of(Parse("host_pool:\n  size: 40%")), 0.4 * limit, kMiB);
  EXPECT_NEAR(bytes_of(Parse("", {{"host_pool.size", "12.5 %"}})), 0.125 * limit, kMiB);
  for (const char* text : {"0%", "100%", "-5%", "12,5%", "nan%", "%", "40%%"}) {
    EXPECT_THAT(Parse("", {{"host_pool.size", text}}),
                FailsWith(StatusCode::kInvalidArgument, "write it like 40%"));
  }
}

TEST(CliSettings, TheExampleFileHoldsTheDefaults) {
  const std::string path = harness::ProgramPath("../share/kvdepot/kvdepot.yaml");
  EXPECT_EQ(ValuesOf(Must(config::ReadSettings(path))), ValuesOf({}));

  const std::string text = Must(ReadSmallFile(path));
  config::Settings settings;
  for (const config::Setting& setting : config::KeysOf(settings)) {
    if (setting.form == config::Setting::Form::kSecret) continue;
    EXPECT_THAT(text, testing::HasSubstr(setting.key.substr(setting.key.rfind('.') + 1) + ": "));
  }
}

TEST(CliSettings, AFlagReplacesWhatTheFileSays) {
  const config::Settings settings =
      Must(Parse("host_pool.size: 1GiB\nlease_time: 5s\ngpu_pool.reserve: [GPU-1]",
                 {{"host_pool.size", "64 GB"}, {"gpu_pool.reserve", "GPU-2,GPU-3"}}));
  EXPECT_EQ(settings.depot.host_pool_bytes, 64'000'000'000);
  EXPECT_EQ(ValuesOf(settings)["host_pool.size"], "64 GB");
  EXPECT_EQ(settings.depot.lease_time, std::chrono::seconds(5));
  EXPECT_THAT(settings.reserved_gpus, testing::ElementsAre("GPU-2", "GPU-3"));
  EXPECT_THAT(Parse("", {{"lease_time", "soon"}}),
              FailsWith(StatusCode::kInvalidArgument, "--lease-time: \"soon\" is not a duration"));
}

TEST(CliSettings, OnlyLoopbackAddressesNeedNoTls) {
  for (const char* address : {"7471", "localhost:7471", "127.8.9.10:7471", "'[::1]:7471'"}) {
    EXPECT_EQ(Must(Parse(fmt::format("tcp.admin: {}", address))).tcp.admin->port, 7471);
  }
  for (const char* address : {"':7471'", "0.0.0.0:7471", "'[::]:7471'", "192.0.2.1:7471"}) {
    for (const char* key : {"admin", "metrics"}) {
      EXPECT_THAT(Parse(fmt::format("tcp:\n  token: 0123456789abcdef\n  {}: {}", key, address)),
                  FailsWith(StatusCode::kInvalidArgument, fmt::format("line 3: tcp.{}: ", key)));
    }
  }
}

TEST(CliSettings, TenantsMayHaveAnyNames) {
  const config::Settings settings =
      Must(Parse("tenants:\n  a.b:\n    quota: 1g\n    users: [root, '7']\n  é:\n"));
  EXPECT_EQ(settings.tenants.size(), 2);
  EXPECT_EQ(settings.tenants.at("a.b").quota_bytes, kGiB);
  EXPECT_THAT(settings.tenants.at("a.b").users, testing::ElementsAre(0, 7));
}

TEST(CliSettings, AByteOrderMarkLineEndsAndQuotesChangeNothing) {
  const config::Settings settings =
      Must(Parse("\xEF\xBB\xBFhost_pool:\r\n  size: '2 GiB'\r\nlease_time: "
                 "1m30s\r\ntransfer: {cpu_threads: \"3\"}\r\n"
                 "gpu_pool.reserve: [GPU-1, GPU-2]\r\n"));
  EXPECT_EQ(settings.depot.host_pool_bytes, 2 * kGiB);
  EXPECT_EQ(settings.depot.lease_time, std::chrono::seconds(90));
  EXPECT_EQ(settings.depot.transfer.cpu_threads, 3);
  EXPECT_THAT(settings.reserved_gpus, testing::ElementsAre("GPU-1", "GPU-2"));
}

TEST(CliSettings, ALoneCarriageReturnEndsAComment) {
  EXPECT_EQ(Must(Parse("# sizes\rhost_pool:\r  size: 2GiB\r")).depot.host_pool_bytes, 2 * kGiB);
}

// Failure case 31.
TEST(CliSettings, AMistakeIsRefusedWithItsLineAndTheFix) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"\nhostpool:\n  size: 1G",
       R"(line 2: "hostpool" is not a setting; did you mean host_pool.size?)"},
      {"host_pool: {size: 1G}\nhost_pool.size: 2G", R"(line 2: "host_pool.size" is set twice)"},
      {"host_pool:\n  size: 64", "line 2: host_pool.size: \"64\" is only 64 B"},
      {"host_pool:\n  size:", "line 2: host_pool.size needs one plain value"},
      {"host_pool: 4GiB", "line 1: expected `key: value` lines"},
      {"lease_time: 30", "write it like 250ms"},
      {"transfer.path: fast", "not auto, direct or staged"},
      {"transfer.cpu_threads: 0", "from 1 to 256"},
      {"gpu_pool.reserve: [0]", "nvidia-smi -L"},
      {"host_pool:\u00A0\n  size: 1G", "line 1: it has a no-break space"},
      {"# \u00A0\nhost_pool:\n\u00A0 size: 1G", "line 3: it has a no-break space"},
      {"host_pool.path: /dev/shm/kv\u202F # trailing", "line 1: it has a no-break space"},
      {"lease_time: 1\u200Bs", "a zero-width space"},
      {"disk: {path: $HOME/kv, size: 1G}", "has a $ variable"},
      {"host_pool.path: /dev/shm/${USER}", "write the whole path"},
      {"socket: ~kvdepot/kv.sock", "starts with ~"},
      {"max_age: 500ms", "give from 1s"},
      {"tenants: {a: {disk_quota: 1G}}", "set disk.path too"},
      {"disk.daily_writes: 3", "with its unit"},
      {"socket: [a", "not valid YAML"},
      {"{lease_time: 1s}\n,", "line 2: this is not valid YAML"},
      {"a: " + std::string(100'000, '['), "not valid YAML"},
      {std::string(kMiB, '#'), "cannot be the right file"},
      {"size: 1G", "did you mean host_pool.size?"},
      {"tenant:\n  a: {}", "did you mean tenants?"},
      {"tenants:\n  a:\n    qouta: 1G",
       "line 3: \"tenants.a.qouta\" is not a setting; did you mean tenants.a.quota?"},
      {"tenants:\n  a:\n  a:", "line 3: \"tenants.a\" is set twice, first on line 2"},
      {"tenants: [a, b]", "each as `NAME:`"},
      {"tenants: {a: {users: []}}", "the list is empty"},
      {"tenants: {a: {users: no-such-user}}", "there is no user"},
      {"tenants: {a: {token: short}}", "openssl rand"},
      {"tcp: {token: 0123456789abcdef, token_file: x}", "is set twice"},
      {"tcp.token_file: /dev/zero", "cannot be the right file"},
      {"tcp.admin: example.org:80", "not an IP address and a port"},
      {"tcp.key: settings.yaml", "set tcp.certificate too"},
      {"tcp: {key: settings.yaml, certificate: settings.yaml}", "has no certificate"},
      {"socket: ~/kv.sock", "write the whole path"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(Parse(text), FailsWith(StatusCode::kInvalidArgument, message));
  }
}

}  // namespace
}  // namespace kvdepot::test
