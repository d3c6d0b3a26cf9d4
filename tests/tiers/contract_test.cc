// What every tier promises.

#include <atomic>
#include <numeric>
#include <thread>

#include "tests/support/redis.h"
#include "tests/tiers/tier_test.h"

namespace kvdepot::test::stores {
namespace {

class TiersContract : public testing::TestWithParam<std::string> {
 protected:
  TiersContract() { Restart(); }

  // As a daemon that stops and starts again.
  void Restart() {
    tier_.reset();
    if (GetParam() == "cluster") {
      if (!server_) server_ = StartServer();
      tier_ = Must(tiers::OpenCluster(
          {.addresses = {server_->address()}, .timeout = std::chrono::seconds(30)}));
    } else {
      const auto io = GetParam() == "disk" ? tiers::IoMode::kAuto : tiers::IoMode::kFallback;
      tier_ = Must(tiers::OpenDisk({.path = folder_.path(), .bytes = 48 * kMiB, .io = io}));
    }
  }

  // Whether each of three scopes still has its first record.
  std::string GetEachScope() {
    std::string marks;
    for (const Scope& scope : {kScope, kOtherNamespace, kOtherTenant}) {
      marks += Get(*tier_, Numbered(*tier_, 0, 1, 1000, scope));
    }
    return marks;
  }

  const ScratchFolder folder_;
  std::unique_ptr<PrivateServer> server_;
  std::unique_ptr<Tier> tier_;
};

INSTANTIATE_TEST_SUITE_P(Tiers, TiersContract, testing::Values("disk", "fallback", "cluster"),
                         [](const auto& info) { return info.param; });

TEST_P(TiersContract, ReturnsExactBytesOfAnySizeInScatteredMemory) {
  const std::vector<uint64_t> sizes = {1,          256,        4095,       4096, 4097,
                                       512 * kKiB, kMiB - 512, kMiB - 511, kMiB, 20 * kMiB + 77};
  const Records records = bench::NumberedRecords(kScope, GenerationOf(*tier_), 0, sizes);
  EXPECT_EQ(Has(*tier_, records), Misses(10));
  EXPECT_EQ(tier_->Write(RecordSet(records, 77 * 256).Fill().records(), WriteMode::kFlush, Soon()),
            Tally{.written = 10});
  EXPECT_EQ(Has(*tier_, records), Hits(10));

  RecordSet target(records, 1001 * 256);
  EXPECT_EQ(tier_->Read(target.Fill(1).records(), Soon()), std::vector(10, true));
  for (size_t i = 0; i < records.size(); ++i) EXPECT_TRUE(target.IsExact(i)) << sizes[i];
  EXPECT_TRUE(target.AreGapsUntouched());

  const Tier::Report report = tier_->GetReport();
  EXPECT_EQ(report.written_bytes, std::reduce(sizes.begin(), sizes.end()));
  EXPECT_EQ(report.read_bytes, report.written_bytes);
  EXPECT_EQ(report.failures, 0);
  EXPECT_TRUE(report.reachable);
}

TEST_P(TiersContract, WritesOnlyWhatIsMissingAndKeepsItOverARestart) {
  EXPECT_EQ(Put(*tier_, Numbered(*tier_, 2, 3, 70'000)), Tally{.written = 3});
  EXPECT_EQ(Put(*tier_, Numbered(*tier_, 1, 5, 70'000)), (Tally{.written = 2, .present = 3}));
  Restart();
  EXPECT_EQ(Get(*tier_, Numbered(*tier_, 0, 7, 70'000)), "0111110");
}

// Failure cases 5 and 6.
TEST_P(TiersContract, AnyOtherIdentityIsAMiss) {
  Records records(7, Numbered(*tier_, 0, 1, 5000).front());
  Put(*tier_, {records[0]});
  records[1].scope.tenant[15] ^= 1;
  records[2].scope.name_space[15] ^= 1;
  records[3].generation ^= 1;
  records[4].space[15] ^= 1;
  records[5].key[15] ^= 1;
  records[6].bytes -= 1;
  EXPECT_EQ(Has(*tier_, records), "1000000");
  EXPECT_EQ(Get(*tier_, records), "1000000");
  EXPECT_EQ(tier_->GetReport().failures, 0);
}

TEST_P(TiersContract, APurgeCoversItsBreadthAndNoMore) {
  for (const auto& [breadth, left] : {std::pair(Breadth::kNamespace, "011"),
                                      {Breadth::kTenant, "001"},
                                      {Breadth::kEverything, "000"}}) {
    for (const Scope& scope : {kScope, kOtherNamespace, kOtherTenant}) {
      Put(*tier_, Numbered(*tier_, 0, 1, 1000, scope));
    }
    ASSERT_EQ(GetEachScope(), "111");
    Restart();  // So it purges what it has never seen.
    ASSERT_OK(tier_->Purge(breadth, kScope, Soon()));
    EXPECT_EQ(GetEachScope(), left);
    Restart();
    EXPECT_EQ(GetEachScope(), left);
  }
}

// Failure case 30.
TEST_P(TiersContract, WritesThatRaceAPurgeNeverReturn) {
  const Records kept = Numbered(*tier_, 0, 4, 4096, kOtherNamespace);
  Put(*tier_, kept);
  const Records doomed = Numbered(*tier_, 0, 400, 4096);
  std::atomic<size_t> writes = 0;
  std::jthread writer([&] {
    for (; writes < doomed.size(); ++writes) Put(*tier_, {doomed[writes]});
  });
  ASSERT_TRUE(Eventually([&] { return writes >= 10; }));
  ASSERT_OK(tier_->Purge(Breadth::kNamespace, kScope, Soon()));
  writer.join();
  Put(*tier_, doomed);  // However late.

  EXPECT_EQ(Get(*tier_, Numbered(*tier_, 0, 400, 4096)), Misses(400));
  Restart();
  EXPECT_EQ(Get(*tier_, Numbered(*tier_, 0, 400, 4096)), Misses(400));
  EXPECT_EQ(Get(*tier_, Numbered(*tier_, 0, 4, 4096, kOtherNamespace)), Hits(4));
}

TEST_P(TiersContract, MemoryIsLeftAloneAfterADeadline) {
  const Records records = Numbered(*tier_, 0, 8, 3 * kMiB);
  ASSERT_EQ(Put(*tier_, records), Tally{.written = 8});
  RecordSet target(records);
  for (const int microseconds : {0, 300, 1000, 3000}) {
    tier_->Read(target.records(), absl::Now() + absl::Microseconds(microseconds));
    target.Fill(/*variant=*/2);
    EXPECT_EQ(Get(*tier_, records), Hits(8));
    for (size_t i = 0; i < records.size(); ++i) EXPECT_TRUE(target.IsExact(i, /*variant=*/2));
  }
  EXPECT_GT(tier_->GetReport().late_calls, 0);
  EXPECT_EQ(tier_->GetReport().failures, 0);
}

TEST_P(TiersContract, AWriteCutShortLeavesExactBytesOrAMiss) {
  uint64_t first = 0;
  size_t failed = 0;
  for (const int microseconds : {0, 300, 1000, 3000}) {
    const Records records = Numbered(*tier_, first += 4, 4, 3 * kMiB);
    RecordSet source(records);
    source.Fill();
    const absl::Time deadline = absl::Now() + absl::Microseconds(microseconds);
    failed += tier_->Write(source.records(), WriteMode::kBehind, deadline).failed;
    source.Fill(/*variant=*/2);
    EXPECT_EQ(Get(*tier_, records).find('X'), std::string::npos);
    EXPECT_EQ(Put(*tier_, records).failed, 0);
    EXPECT_EQ(Get(*tier_, records), Hits(4));
  }
  EXPECT_GE(failed, 4);
  EXPECT_EQ(tier_->GetReport().failures, 0);
}

// On a disk, the writers also go round the ring several times, and overtake the readers.
TEST_P(TiersContract, ManyReadersAndWritersSeeNoWrongByte) {
  std::atomic<size_t> hits = 0;
  std::vector<std::jthread> threads;
  for (uint64_t thread = 0; thread < 10; ++thread) {
    threads.emplace_back([&, thread] {
      for (uint64_t step = 0; step < 10; ++step) {
        EXPECT_EQ(Put(*tier_, Numbered(*tier_, thread * 20 + step * 4, 4, 600'000)).failed, 0);
        const std::string marks = Get(*tier_, Numbered(*tier_, step * 22, 8, 600'000));
        EXPECT_EQ(marks.find('X'), std::string::npos);
        hits += std::ranges::count(marks, '1');
      }
    });
  }
  threads.clear();
  EXPECT_GT(hits, 0);
  EXPECT_EQ(tier_->GetReport().failures, 0);
}

}  // namespace
}  // namespace kvdepot::test::stores
