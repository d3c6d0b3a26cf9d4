// What encryption hides, and what it refuses.

#include <cstring>

#include "server/tiers/disk/format.h"
#include "server/tiers/parts.h"
#include "tests/support/redis.h"
#include "tests/tiers/disk_test.h"

namespace kvdepot::test::stores {
namespace {

std::string PlainBytesOf(const Record& record) {
  RecordSet set({record});
  std::string bytes(record.bytes, '\0');
  tiers::CopyFromRecord(set.Fill().records().front(), 0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

template <typename T>
std::string TextOfStruct(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

class TiersEncryptedDisk : public DiskTest {
 protected:
  Tier& OpenWith(const char* key, bool reads_plain = true) {
    Open();
    tier_ = tiers::Encrypted(std::move(tier_), key, reads_plain);
    return *tier_;
  }
  tiers::disk::IndexEntry Entry(size_t slot) const {
    tiers::disk::IndexEntry entry;
    std::memcpy(&entry, &ReadWhole(File("index"))[slot * sizeof entry], sizeof entry);
    return entry;
  }
  // As one who knows the format would.
  void Forge(size_t slot, tiers::disk::IndexEntry entry) const {
    entry.seal = tiers::disk::SealOf(entry);
    Overwrite(File("index"), slot * sizeof entry, TextOfStruct(entry));
  }
};

TEST_F(TiersEncryptedDisk, PlainRecordsStillOpenAndAnotherKeyOnlyMisses) {
  const Records records = Numbered(Open(), 0, 4, 5000);
  Put(*tier_, {records[0], records[1]});
  Put(OpenWith("first"), {records[2]});
  EXPECT_EQ(Get(*tier_, records), "1110");
  EXPECT_EQ(Has(*tier_, records), "1110");
  EXPECT_EQ(Get(OpenWith("first", /*reads_plain=*/false), records), "0010");
  EXPECT_EQ(Get(OpenWith("second"), records), "1100");
  EXPECT_EQ(tier_->GetReport().failures, 0);
  EXPECT_EQ(Get(Open(), records), "1100");

  options_.bytes = 4 * kMiB;
  EXPECT_EQ(Get(OpenWith("first"), records), "1110");
}

TEST_F(TiersEncryptedDisk, NeitherBytesNorKeysAreInTheFiles) {
  Records records = Numbered(Open(), 0, 2, 5000);
  records[0].key.fill('p');
  records[1].key.fill('e');
  Put(*tier_, {records[0]});
  Put(OpenWith("key"), {records[1]});
  const std::string files = ReadWhole(File("index")) + ReadWhole(File("data.0"));
  for (size_t i = 0; i < records.size(); ++i) {
    EXPECT_EQ(files.find(PlainBytesOf(records[i]).substr(100, 32)) == std::string::npos, i == 1);
    EXPECT_EQ(files.find(TextOfStruct(records[i].key)) == std::string::npos, i == 1);
  }
}

TEST_F(TiersEncryptedDisk, AForgedOrSwappedRecordIsACountedMiss) {
  const Records records = Numbered(OpenWith("key"), 0, 7, 5000);
  Put(*tier_, records);
  tier_.reset();
  std::array swapped = {Entry(0), Entry(1)};
  std::swap(swapped[0].position, swapped[1].position);
  Forge(0, swapped[0]);
  Forge(1, swapped[1]);
  for (size_t slot = 2; const uint64_t offset : {0, 2500, 5031}) {  // The seed, the text, the tag.
    const uint64_t at = Entry(slot++).position + offset;
    Overwrite(File("data.0"), at, {static_cast<char>(ReadWhole(File("data.0"))[at] ^ 1)});
  }
  tiers::disk::IndexEntry younger = Entry(5);
  younger.packed_header.object_bytes += uint64_t{1} << 32;
  Forge(5, younger);

  EXPECT_EQ(Get(OpenWith("key"), records), "0000001");
  EXPECT_EQ(tier_->GetReport().failures, 6);
  EXPECT_EQ(Put(*tier_, records), (Tally{.written = 6, .present = 1}));
  EXPECT_EQ(Get(*tier_, records), Hits(7));
}

TEST(TiersEncryptedCluster, NobodyWithoutTheKeyCanReadPlantOrSwap) {
  const auto server = StartServer();
  const auto open = [&] {
    return Must(tiers::OpenCluster(
        {.addresses = {server->address()}, .timeout = std::chrono::seconds(30)}));
  };
  const auto tier = tiers::Encrypted(open(), "key", /*reads_plain=*/false);
  const Records records = Numbered(*tier, 0, 6, 5000);
  Put(*tier, {records[0], records[1], records[2]});
  const PrivateServer::Words keys = Must(server->Call({"KEYS", "*:1:*"}));
  std::vector<std::string> values;
  for (const std::string& key : keys) values.push_back(Must(server->Call({"GET", key})).at(0));
  for (size_t i = 0; i < 9; ++i) {
    EXPECT_EQ(values.at(i % 3).find(PlainBytesOf(records[i / 3]).substr(100, 32)),
              std::string::npos);
  }
  constexpr size_t kHeader = sizeof(tiers::PartHeader);
  Must(server->Call({"SET", keys[0], values[1]}));
  Must(server->Call({"SET", keys[1], values[1].substr(0, kHeader) + values[0].substr(kHeader)}));
  values[2][offsetof(tiers::PartHeader, provenance)] ^= 1;
  Must(server->Call({"SET", keys[2], values[2]}));
  Put(*open(), {records[3]});
  Put(*tiers::Encrypted(open(), "another key", /*reads_plain=*/false), {records[4]});
  Put(*tier, {records[5]});

  EXPECT_EQ(Get(*tier, records), "000001");
  EXPECT_EQ(tier->GetReport().failures, 3);
  EXPECT_EQ(Get(*tiers::Encrypted(open(), "key", /*reads_plain=*/true), records), "000101");
}

}  // namespace
}  // namespace kvdepot::test::stores
