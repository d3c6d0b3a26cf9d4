// The stored formats, against the samples in fixtures/, which were made without this code.

#include <absl/strings/escaping.h>

#include <fstream>

#include "client/harness/process.h"
#include "tests/support/redis.h"
#include "tests/tiers/disk_test.h"
#include "tests/tiers/faulty_helper.h"

namespace kvdepot::test::stores {
namespace {

constexpr const char* kSecretOfSamples = "the secret of the samples";

std::filesystem::path Fixture(const std::string& name) {
  return harness::ProgramPath("../share/kvdepot/fixtures/" + name);
}

std::string SampleBytes(const Record& record) {
  std::string bytes;
  for (uint64_t at = 0; at < record.bytes; ++at) {
    bytes += static_cast<char>((at + record.key[0]) % 251);
  }
  return bytes;
}

// Of a record that lies in one extent.
std::span<char> MemoryOf(const Record& record) {
  std::span<char> bytes;
  record.memory->ForEachExtent(0, record.bytes, [&](memory::Extent extent) {
    bytes = {reinterpret_cast<char*>(extent.data()), extent.size()};
  });
  return bytes;
}

void ExpectReadsSamples(Tier& tier, const RecordSet& set) {
  EXPECT_EQ(tier.Read(set.records(), Soon()), std::vector(set.records().size(), true));
  for (const Record& record : set.records()) {
    EXPECT_TRUE(std::ranges::equal(MemoryOf(record), SampleBytes(record)));
  }
}

using TiersFormat = DiskTest;

TEST_F(TiersFormat, ReadsAndWritesTheDiskSampleOfVersion1) {
  options_.bytes = 128 * kKiB;
  copy(Fixture("disk-v1"), options_.path);
  const RecordSet set(bench::NumberedRecords(kScope, GenerationOf(Open()), 0, {300, 20'000}));
  ExpectReadsSamples(*tier_, set);
  EXPECT_EQ(tier_->GetReport().records, 2);  // The third is purged.

  remove(File("manifest"));
  ASSERT_EQ(Tally::Of(Open().Write(set.records(), WriteMode::kFlush, Soon())), Tally{.written = 2});
  for (const auto& [name, bytes] :
       {std::pair("manifest", 65), {"index", 256}, {"data.0", 12288}, {"data.1", 12288}}) {
    EXPECT_EQ(ReadWhole(File(name)).substr(0, bytes),
              ReadWhole(Fixture("disk-v1") / File(name).filename()).substr(0, bytes))
        << name;
  }
}

TEST_F(TiersFormat, TheDiskSampleOfVersion1OpensWholeAtAnotherSizeBesideANewFolder) {
  options_.bytes = kMiB;
  copy(Fixture("disk-v1"), options_.path);
  tier_ = Must(tiers::OpenDisks(
      std::array{tiers::DiskOptions{.path = scratch_.path() / "new", .bytes = kMiB}, options_}));
  ExpectReadsSamples(
      *tier_, RecordSet(bench::NumberedRecords(kScope, GenerationOf(*tier_), 0, {300, 20'000})));
  EXPECT_EQ(tier_->GetReport().records, 2);
}

TEST_F(TiersFormat, ReadsAndWritesTheClusterSampleOfVersion1) {
  const Record sample{.bytes = kMiB};
  const auto server = StartServer();
  std::map<std::string, std::string> parts;
  std::ifstream lines(Fixture("cluster-v1.txt"));
  for (std::string key, hex; lines >> key >> hex;) {
    std::string value = absl::HexStringToBytes(hex);
    if (key.starts_with("kvdepot:1:")) {
      value += SampleBytes(sample).substr(parts.size() * 1'048'064, 1'048'064);
      parts[key] = value;
    }
    Must(server->Call({"SET", key, value}));
  }
  ASSERT_EQ(parts.size(), 2);
  const auto tier = Must(
      tiers::OpenCluster({.addresses = {server->address()}, .timeout = std::chrono::seconds(30)}));
  const RecordSet set(Numbered(*tier, 0, 1, sample.bytes));
  ExpectReadsSamples(*tier, set);

  Must(server->Call({"FLUSHALL"}));
  ASSERT_EQ(Tally::Of(tier->Write(set.records(), WriteMode::kBehind, Soon())), Tally{.written = 1});
  for (const auto& [key, value] : parts) {
    EXPECT_TRUE(Must(server->Call({"GET", key})) == PrivateServer::Words{value}) << key;
  }
}

TEST_F(TiersFormat, ReadsTheEncryptedDiskSample) {
  options_.bytes = 128 * kKiB;
  copy(Fixture("disk-encrypted"), options_.path);
  Open();
  tier_ = tiers::Encrypted(std::move(tier_), kSecretOfSamples, /*reads_plain=*/false);
  ExpectReadsSamples(*tier_, RecordSet(Numbered(*tier_, 0, 1, 20'000)));
}

TEST_F(TiersFormat, ReadsTheHelpersSamplePlainAndEncrypted) {
  FaultyHelper helper(/*wants_packs=*/true);
  std::ifstream lines(Fixture("helper-v1.txt"));
  for (std::string key, hex; lines >> key >> hex;) helper.Hold(key, absl::HexStringToBytes(hex));
  const auto tier = tiers::Encrypted(helper.Open(), kSecretOfSamples, /*reads_plain=*/true);
  ExpectReadsSamples(*tier, RecordSet(Numbered(*tier, 0, 6, 300)));
}

}  // namespace
}  // namespace kvdepot::test::stores
