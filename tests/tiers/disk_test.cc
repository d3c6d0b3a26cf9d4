// The disk tier's bounds, and its folder.

#include "tests/tiers/disk_test.h"

#include <sys/stat.h>

#include <fstream>
#include <random>

#include "server/tiers/disk/write_budget.h"

namespace kvdepot::test::stores {
namespace {

using testing::Contains;
using testing::ElementsAre;
using TiersDisk = DiskTest;

uint64_t BytesOnDisk(const std::filesystem::path& folder) {
  uint64_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    struct stat facts{};
    EXPECT_EQ(stat(file.path().c_str(), &facts), 0);
    EXPECT_EQ(facts.st_mode & 077, 0) << file;
    bytes += facts.st_blocks * 512;
  }
  return bytes;
}

TEST_F(TiersDisk, ReservesItsSizeAndNeverExceedsIt) {
  Tier& tier = Open();
  EXPECT_GT(BytesOnDisk(options_.path), options_.bytes * 98 / 100);
  const Records records = Numbered(tier, 0, 100, 300 * kKiB);
  EXPECT_EQ(Put(tier, records, WriteMode::kFlush), Tally{.written = 100});
  EXPECT_LE(BytesOnDisk(options_.path), options_.bytes);

  const std::string newest = Misses(74) + Hits(26);  // 8 MiB, less 2%, holds 26 of them.
  EXPECT_EQ(Get(tier, records), newest);
  EXPECT_EQ(tier.GetReport().used_bytes, 26 * 300 * kKiB);
  EXPECT_EQ(Get(Open(), records), newest);
  EXPECT_EQ(tier_->GetReport().records, 26);
  EXPECT_EQ(Put(*tier_, Numbered(*tier_, 100, 1, 8 * kMiB)), Tally{.dropped = 1});
}

TEST_F(TiersDisk, TinyRecordsAreBoundedByTheIndex) {
  const Records records = Numbered(Open(), 0, 1300, 256);
  Put(*tier_, {records.begin(), records.begin() + 700});
  Put(Open(), {records.begin() + 700, records.end()});
  const std::string newest = Misses(788) + Hits(512);  // One for each 16 KiB.
  EXPECT_EQ(Get(*tier_, records), newest);
  EXPECT_EQ(Get(Open(), records), newest);
}

TEST_F(TiersDisk, ARecordThatIsOfferedAgainStaysAndIsNeverRewritten) {
  Tier& tier = Open();
  const Records hot = Numbered(tier, 0, 1, 256 * kKiB);
  size_t writes = 0;
  for (uint64_t step = 1; step <= 30; ++step) {
    writes += Put(tier, hot).written;
    Put(tier, Numbered(tier, step * 4, 4, 256 * kKiB));
    ASSERT_EQ(Get(tier, hot), "1") << step;
  }
  EXPECT_EQ(writes, 1);
  EXPECT_EQ(Get(Open(), hot), "1");
}

TEST_F(TiersDisk, TheWriteBudgetDropsWritesButNotAFlush) {
  options_.write_bytes_per_day = 24 * kMiB;
  Tier& tier = Open();
  const Records records = Numbered(tier, 0, 8, 200 * kKiB);
  EXPECT_EQ(Put(tier, records), (Tally{.written = 5, .dropped = 3}));
  EXPECT_EQ(Get(tier, records), "11111000");
  EXPECT_EQ(Put(tier, records, WriteMode::kFlush), (Tally{.written = 3, .present = 5}));
}

TEST(TiersWriteBudget, RefillsEvenlyUpToAnHoursShare) {
  tiers::disk::WriteBudget budget(24'000);
  const absl::Time start = absl::FromUnixSeconds(1'000'000);
  EXPECT_TRUE(budget.Spend(1000, start));
  EXPECT_FALSE(budget.Spend(501, start + absl::Minutes(30)));
  EXPECT_TRUE(budget.Spend(500, start + absl::Minutes(30)));
  EXPECT_FALSE(budget.Spend(1001, start + absl::Hours(100)));
  EXPECT_TRUE(budget.Spend(1000, start));  // The clock was set back.
}

TEST_F(TiersDisk, RecoveryReadsTheIndexAndNotTheData) {
  options_.bytes = 64 * kMiB;
  const Records records = Numbered(Open(), 0, 60, kMiB);
  Put(*tier_, records);
  const auto bytes_read = [] {
    return ProcessFigure("/proc/self/io", "rchar") + ProcessFigure("/proc/self/io", "read_bytes");
  };
  Open();  // Brings in the program's own pages.
  const uint64_t before = bytes_read();
  Open();
  EXPECT_LT(bytes_read() - before, options_.bytes / 32);
  EXPECT_EQ(Get(*tier_, records), Hits(60));
}

TEST_F(TiersDisk, AFolderInUseIsRefusedAndLeftUntouched) {
  const Records records = Numbered(Open(), 0, 3, 5000);
  Put(*tier_, records);
  const auto before = Snapshot();
  options_.bytes *= 2;
  EXPECT_THAT(tiers::OpenDisk(options_), FailsWith(StatusCode::kAlreadyExists, "another kvdepotd"));
  EXPECT_EQ(Snapshot(), before);
  EXPECT_EQ(Get(*tier_, records), Hits(3));
}

TEST_F(TiersDisk, ANewerOrForeignFormatIsRefusedAndLeftUntouched) {
  Open();
  tier_.reset();
  for (const auto& [offset, text] : {std::pair(8, "format 2"), {0, "is not kvdepot's"}}) {
    Overwrite(File("manifest"), offset, "\2");
    const auto before = Snapshot();
    EXPECT_THAT(tiers::OpenDisk(options_), FailsWith(StatusCode::kFailedPrecondition, text));
    EXPECT_THAT(Probe(options_), ElementsAre(Finds(Finding::kProblem, text)));
    EXPECT_EQ(Snapshot(), before);
  }
}

TEST_F(TiersDisk, RecordsOfMixedSizesStayExactThroughLapsHoldsAndResizes) {
  std::mt19937 random(1);
  std::vector<uint64_t> sizes(1200);
  for (uint64_t& size : sizes) size = 1 + random() % (random() % 8 == 0 ? 400'000 : 30'000);
  const Records all = bench::NumberedRecords(kScope, GenerationOf(Open()), 0, sizes);
  std::ofstream(File("notes")) << "mine";
  permissions(File("notes"), std::filesystem::perms::owner_all);
  const Records hot(all.begin(), all.begin() + 10);
  for (int step = 0; step < 40; ++step) {
    SCOPED_TRACE(step);
    tier_->Hold(step % 3 == 0);
    Put(*tier_, hot);
    EXPECT_EQ(Put(*tier_, {all.begin() + step * 30, all.begin() + step * 30 + 30}).failed, 0);
    ASSERT_EQ(Has(*tier_, hot), Hits(10));
    const std::string before = Has(*tier_, all);
    const uint64_t old_bytes = options_.bytes;
    if (step % 2 == 1) options_.bytes = 4 * kMiB + random() % (6 * kMiB);
    const std::string after = Has(Open(), all);
    ASSERT_EQ(Get(*tier_, all), after);
    if (options_.bytes >= old_bytes) {
      ASSERT_EQ(after, before);
    }
    ASSERT_LE(BytesOnDisk(options_.path), options_.bytes + 4096);  // With the notes.
  }
  EXPECT_EQ(ReadWhole(File("notes")), "mine");
}

TEST_F(TiersDisk, AHoldRefusesToOverwriteWhatItHasBeenOffered) {
  const Records records = Numbered(Open(), 0, 60, 300 * kKiB);
  Put(*tier_, {records.begin(), records.begin() + 26});
  tier_->Hold(true);
  EXPECT_EQ(Put(*tier_, {records.begin() + 20, records.end()}),
            (Tally{.written = 20, .present = 6, .dropped = 14}));
  EXPECT_EQ(Get(Open(), records), Misses(20) + Hits(26) + Misses(14));
}

TEST_F(TiersDisk, PurgingMoreScopesThanItCanListPurgesAll) {
  options_.bytes = kMiB;  // Room for 128 tokens, of which one is for everything.
  const Records records = Numbered(Open(), 0, 1, 256);
  Put(*tier_, records);
  for (uint8_t i = 1; i < 128; ++i) {
    ASSERT_OK(tier_->Purge(Breadth::kNamespace, {.tenant = {9}, .name_space = {i}}, Soon()));
  }
  EXPECT_EQ(Get(Open(), records), "1");
  ASSERT_OK(tier_->Purge(Breadth::kNamespace, kOtherTenant, Soon()));
  EXPECT_EQ(Open().GetReport().records, 0);
}

TEST_F(TiersDisk, BadOptionsAreRefusedByName) {
  std::ofstream(scratch_.path() / "file") << "text";
  for (const auto& [options, text] : std::vector<std::pair<tiers::DiskOptions, std::string>>{
           {{.path = "", .bytes = kGiB}, "no path"},
           {{.path = options_.path, .bytes = 1000}, "at least 128 KiB"},
           {{.path = options_.path, .bytes = kGiB * kGiB}, "needs 1 EiB"},
           {{.path = scratch_.path() / "file" / "tier", .bytes = kMiB}, "another path"}}) {
    EXPECT_THAT(tiers::OpenDisk(options).status().ToString(), testing::HasSubstr(text));
    EXPECT_THAT(Probe(options), ElementsAre(Finds(Finding::kProblem, text)));
  }
}

TEST_F(TiersDisk, AProbeChangesNothing) {
  EXPECT_THAT(Probe(options_), Contains(Finds(Finding::kFine, "has room for")));
  EXPECT_TRUE(is_empty(scratch_.path()));
  Open();
  const auto before = Snapshot();
  EXPECT_THAT(Probe(options_), Contains(Finds(Finding::kFine, "holds a disk tier of 8 MiB")));
  EXPECT_EQ(Snapshot(), before);
}

}  // namespace
}  // namespace kvdepot::test::stores
