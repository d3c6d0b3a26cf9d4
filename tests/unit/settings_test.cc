#include "server/config/settings.h"

#include "client/harness/process.h"
#include "common/text.h"
#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

using config::ParseSettings;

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

TEST(CliSettings, TheExampleFileHoldsTheDefaults) {
  const config::Settings read =
      Must(config::ReadSettings(harness::ProgramPath("../share/kvdepot/kvdepot.yaml")));
  const auto values = [](const config::Settings& s) {
    return std::tuple(s.socket, s.reserved_gpus, s.depot.host_pool_bytes,
                      s.depot.host_segment_bytes, s.depot.lease_time, s.depot.transfer.path,
                      s.depot.transfer.gpu_pool_bytes, s.depot.transfer.cpu_threads);
  };
  EXPECT_EQ(values(read), values(config::Settings()));
}

TEST(CliSettings, AByteOrderMarkLineEndsAndQuotesChangeNothing) {
  const config::Settings settings =
      Must(ParseSettings("\xEF\xBB\xBFhost_pool:\r\n  size: '2 GiB'\r\nlease_time: "
                         "1m30s\r\ntransfer: {cpu_threads: \"3\"}\r\n"
                         "gpu_pool.reserve: [GPU-1, GPU-2]\r\n",
                         "file"));
  EXPECT_EQ(settings.depot.host_pool_bytes, 2 * kGiB);
  EXPECT_EQ(settings.depot.lease_time, std::chrono::seconds(90));
  EXPECT_EQ(settings.depot.transfer.cpu_threads, 3);
  EXPECT_THAT(settings.reserved_gpus, testing::ElementsAre("GPU-1", "GPU-2"));
}

TEST(CliSettings, ALoneCarriageReturnEndsAComment) {
  EXPECT_EQ(
      Must(ParseSettings("# sizes\rhost_pool:\r  size: 2GiB\r", "file")).depot.host_pool_bytes,
      2 * kGiB);
}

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
      {"socket: [a", "not valid YAML"},
      {"a: " + std::string(100'000, '['), "not valid YAML"},
      {std::string(kMiB, '#'), "cannot be a settings file"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(ParseSettings(text, "file"), FailsWith(StatusCode::kInvalidArgument, message));
  }
}

}  // namespace
}  // namespace kvdepot::test
