// Failure case 28: whatever happens to the files, one counted failure and then a miss.

#include "server/tiers/disk/format.h"
#include "tests/tiers/disk_test.h"

namespace kvdepot::test::stores {
namespace {

// Four records of 64 KiB, which lie in order at the start of the first data file.
class TiersDiskDamage : public DiskTest {
 protected:
  static constexpr uint64_t kBytes = 64 * kKiB;

  TiersDiskDamage() : records_(Numbered(Open(), 0, 4, kBytes)) { Put(*tier_, records_); }

  void FlipBit(const std::string& file, uint64_t offset) {
    Overwrite(File(file), offset, {static_cast<char>(ReadWhole(File(file)).at(offset) ^ 4)});
  }

  // Changes the first structure in a file, and gives it the right seal.
  template <typename T>
  void Forge(const std::string& file, uint64_t T::* field, uint64_t value) {
    T stored;
    std::ranges::copy(ReadWhole(File(file)).substr(0, sizeof stored),
                      reinterpret_cast<char*>(&stored));
    stored.*field = value;
    stored.seal = tiers::disk::SealOf(stored);
    Overwrite(File(file), 0, {reinterpret_cast<const char*>(&stored), sizeof stored});
  }

  void ExpectMissesThenHealing(const std::string& marks, uint64_t failures) {
    EXPECT_EQ(Get(*tier_, records_), marks);
    EXPECT_EQ(Has(*tier_, records_), marks);
    EXPECT_EQ(Get(*tier_, records_), marks);
    EXPECT_EQ(Put(*tier_, records_).written, std::ranges::count(marks, '0'));
    EXPECT_EQ(Get(*tier_, records_), Hits(4));
    EXPECT_EQ(tier_->GetReport().failures, failures);
    EXPECT_TRUE(tier_->GetReport().reachable);
    EXPECT_EQ(Get(Open(), records_), Hits(4));
  }

  const Records records_;
};

TEST_F(TiersDiskDamage, AFlippedBit) {
  FlipBit("data.0", 2 * kBytes - 1);
  ExpectMissesThenHealing("1011", 1);
}

TEST_F(TiersDiskDamage, ATornWrite) {
  tier_.reset();
  Overwrite(File("data.0"), 3 * kBytes + 8192, std::string(4096, '\0'));
  Open();
  ExpectMissesThenHealing("1110", 1);
}

TEST_F(TiersDiskDamage, SwappedRecords) {
  const std::string data = ReadWhole(File("data.0"));
  Overwrite(File("data.0"), 0, data.substr(kBytes, kBytes) + data.substr(0, kBytes));
  ExpectMissesThenHealing("0011", 2);
}

TEST_F(TiersDiskDamage, AFileDeletedAfterALookup) {
  ASSERT_EQ(Has(*tier_, records_), Hits(4));
  remove(File("data.0"));
  ExpectMissesThenHealing("0000", 1);
}

TEST_F(TiersDiskDamage, AFileCutAfterALookup) {
  ASSERT_EQ(Has(*tier_, records_), Hits(4));
  resize_file(File("data.0"), kBytes);
  ExpectMissesThenHealing("0000", 1);
}

TEST_F(TiersDiskDamage, AllFilesDeleted) {
  for (const auto& [file, facts] : Snapshot()) std::filesystem::remove(file);
  ExpectMissesThenHealing("0000", 1);
}

TEST_F(TiersDiskDamage, TheFolderDeleted) {
  std::filesystem::remove_all(options_.path);
  EXPECT_EQ(Get(*tier_, records_), Misses(4));
  EXPECT_EQ(Put(*tier_, records_), Tally{.failed = 4});
  EXPECT_FALSE(tier_->GetReport().reachable);
  EXPECT_THAT(tier_->GetReport().last_error, FailsWith(StatusCode::kNotFound, "restart kvdepotd"));
}

TEST_F(TiersDiskDamage, AnyFlippedBitOfAnIndexEntryLosesOnlyItsRecord) {
  for (uint64_t offset = 128; offset < 256; ++offset) {
    FlipBit("index", offset);
    ASSERT_EQ(Has(Open(), records_), "1011") << offset;
    FlipBit("index", offset);
  }
}

TEST_F(TiersDiskDamage, ADamagedManifestOrAMissingFileStartsEmpty) {
  FlipBit("manifest", 25);
  Open();
  ExpectMissesThenHealing("0000", 0);
  remove(File("data.3"));
  Open();
  ExpectMissesThenHealing("0000", 0);
}

TEST_F(TiersDiskDamage, ASealedIndexEntryWithAnImpossiblePositionLosesOnlyItsRecord) {
  Forge("index", &tiers::disk::IndexEntry::position, 8 * kBytes + 1);
  Open();
  ExpectMissesThenHealing("0111", 0);
}

TEST_F(TiersDiskDamage, ACodedRecordOfAnotherStoredSizeIsAMissThatStaysInItsMemory) {
  Records written = Numbered(*tier_, 4, 2, kBytes);
  for (tiers::Record& record : written) record.decoded_bytes = 2 * kBytes;
  Put(*tier_, written);

  Records wanted = written;
  wanted[0].bytes -= 4096;
  wanted[1].bytes += 4096;
  EXPECT_EQ(Get(Open(), wanted), "00");
  EXPECT_EQ(tier_->GetReport().failures, 2);
  EXPECT_EQ(Put(*tier_, wanted).written, 2);
  EXPECT_EQ(Get(Open(), wanted), "11");
}

TEST_F(TiersDiskDamage, ASealedManifestCannotTakeMoreThanTheConfiguredSize) {
  Forge("manifest", &tiers::disk::Manifest::data_file_bytes, options_.bytes);
  EXPECT_LT(Open().GetReport().capacity_bytes, options_.bytes);
  ExpectMissesThenHealing("0000", 0);
}

TEST_F(TiersDiskDamage, DamagedOrLostTokensNeverUndoAPurge) {
  ASSERT_OK(tier_->Purge(Breadth::kNamespace, kScope, Soon()));
  EXPECT_EQ(tier_->GetReport().used_bytes, 0);
  EXPECT_EQ(Put(*tier_, records_), Tally{.dropped = 4});
  FlipBit("tokens", 40);
  EXPECT_NE(GenerationOf(Open()), records_[0].generation);
  EXPECT_EQ(tier_->GetReport().records, 0);
  remove(File("tokens"));
  EXPECT_NE(GenerationOf(Open()), records_[0].generation);
  EXPECT_EQ(tier_->GetReport().records, 0);
}

}  // namespace
}  // namespace kvdepot::test::stores
