// What every tier promises.

#include <atomic>
#include <csignal>
#include <numeric>
#include <thread>

#include "tests/support/helped_store.h"
#include "tests/support/redis.h"
#include "tests/tiers/tier_test.h"

namespace kvdepot::test::stores {
namespace {

class TiersContract : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_STORE(kind());
    if (kind() == "cluster") server_ = StartServer();
    if (kind() == "tls") server_ = StartTlsServer(folder_.path());
    if (NeedsHelper(kind())) helped_.emplace(kind());
    Restart();
  }

  static std::string kind() { return GetParam().substr(0, GetParam().find('_')); }

  // As a daemon that stops and starts again.
  void Restart() {
    tier_.reset();
    tiers::ClusterOptions cluster{.timeout = timeout_};
    if (server_) cluster.addresses = {server_->address()};
    if (helped_) cluster.helper = helped_->helper->socket();
    if (kind() == "tls") {
      cluster.addresses = {server_->tls_address()};
      cluster.tls = {.mode = tiers::TlsOptions::Mode::kOn, .ca_path = folder_.path() / "ca.crt"};
    }
    const auto io = kind() == "disk" ? tiers::IoMode::kAuto : tiers::IoMode::kFallback;
    tier_ = Must(server_ || helped_
                     ? tiers::OpenCluster(cluster)
                     : tiers::OpenDisk({.path = folder_.path(), .bytes = 48 * kMiB, .io = io}));
    if (GetParam().ends_with("_encrypted")) {
      tier_ = tiers::Encrypted(std::move(tier_), "a key", /*reads_plain=*/false);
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
  std::optional<HelpedStore> helped_;
  std::chrono::milliseconds timeout_ = std::chrono::seconds(30);
  std::unique_ptr<Tier> tier_;
};

INSTANTIATE_TEST_SUITE_P(Tiers, TiersContract,
                         testing::Values("disk", "disk_encrypted", "fallback", "cluster",
                                         "cluster_encrypted", "tls", "mooncake", "s3"),
                         [](const auto& info) { return info.param; });

TEST_P(TiersContract, ReturnsExactBytesOfAnySizeInScatteredMemory) {
  const std::vector<uint64_t> sizes = {
      1,          256,        4095,       4096, 4097,     512 * kKiB - 24,
      512 * kKiB, kMiB - 512, kMiB - 511, kMiB, 8 * kMiB, 20 * kMiB + 77};
  const Records records = bench::NumberedRecords(kScope, GenerationOf(*tier_), 0, sizes);
  EXPECT_EQ(Has(*tier_, records), Misses(sizes.size()));
  EXPECT_EQ(Tally::Of(tier_->Write(RecordSet(records, 77 * 256).Fill().records(), WriteMode::kFlush,
                                   Soon())),
            Tally{.written = sizes.size()});
  EXPECT_EQ(Has(*tier_, records), Hits(sizes.size()));

  RecordSet target(records, 1001 * 256);
  EXPECT_EQ(tier_->Read(target.Fill(1).records(), Soon()), std::vector(sizes.size(), true));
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
    failed += Tally::Of(tier_->Write(source.records(), WriteMode::kBehind, deadline)).failed;
    source.Fill(/*variant=*/2);
    EXPECT_EQ(Get(*tier_, records).find('X'), std::string::npos);
    EXPECT_EQ(Put(*tier_, records).failed, 0);
    // Mooncake takes a key that the first write is still storing for one that is there.
    EXPECT_TRUE(Eventually([&] { return Get(*tier_, records) == Hits(4); }));
  }
  EXPECT_GE(failed, 4);
  EXPECT_EQ(tier_->GetReport().failures, 0);
}

// On a disk, the writers also go round the ring several times, and overtake the readers.
TEST_P(TiersContract, ManyReadersAndWritersSeeNoWrongByte) {
  std::atomic<size_t> hits = 0;
  std::vector<std::jthread> threads;
  threads.reserve(10);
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

// What every tier in another process promises.
class TiersRemoteContract : public TiersContract {
 protected:
  TiersRemoteContract() { timeout_ = std::chrono::seconds(2); }

  harness::Process& store() { return helped_ ? helped_->store->process() : server_->process(); }
  bool IsUp() { return tier_->GenerationsOf({&kScope, 1}, Soon()).ok(); }
  static absl::Time Shortly() { return absl::Now() + absl::Milliseconds(300); }
};

INSTANTIATE_TEST_SUITE_P(Tiers, TiersRemoteContract,
                         testing::Values("cluster", "tls", "mooncake", "s3"),
                         [](const auto& info) { return info.param; });

TEST_P(TiersRemoteContract, AFrozenStoreCostsMissesUntilItThaws) {
  const Records records = Numbered(*tier_, 0, 6, 3 * kMiB);
  ASSERT_EQ(Put(*tier_, records), Tally{.written = 6});
  const Records late = Numbered(*tier_, 6, 6, 3 * kMiB);
  store().Signal(SIGSTOP);
  RecordSet target(records);
  EXPECT_EQ(tier_->Read(target.records(), Shortly()), std::vector(6, false));
  target.Fill(/*variant=*/2);
  EXPECT_EQ(
      Tally::Of(tier_->Write(RecordSet(late).Fill().records(), WriteMode::kBehind, Shortly())),
      Tally{.failed = 6});
  EXPECT_FALSE(IsUp());
  EXPECT_FALSE(tier_->Purge(Breadth::kNamespace, kOtherNamespace, Shortly()).ok());
  EXPECT_FALSE(tier_->GetReport().reachable);
  EXPECT_THAT(tier_->GetReport().last_error.ToString(), testing::HasSubstr("no answer for 2s"));

  store().Signal(SIGCONT);
  EXPECT_TRUE(Eventually([&] { return Get(*tier_, records) == Hits(6); }));
  EXPECT_EQ(Get(*tier_, late).find('X'), std::string::npos);
  for (size_t i = 0; i < records.size(); ++i) EXPECT_TRUE(target.IsExact(i, /*variant=*/2));
}

TEST_P(TiersRemoteContract, AKilledStoreCostsMissesAndComesBackEmptyUnderANewGeneration) {
  const Records old = Numbered(*tier_, 0, 4, 70'000);
  ASSERT_EQ(Put(*tier_, old), Tally{.written = 4});
  const tiers::Lineage before = Must(tier_->LineagesOf({&kScope, 1}, Soon())).front();
  store().Signal(SIGKILL);
  store().Wait(absl::Minutes(1));
  EXPECT_EQ(Get(*tier_, old), Misses(4));
  EXPECT_EQ(Put(*tier_, old), Tally{.failed = 4});
  EXPECT_FALSE(IsUp());
  EXPECT_GT(tier_->GetReport().failures, 0);

  ASSERT_OK(helped_ ? helped_->store->Restart() : server_->Restart());
  ASSERT_TRUE(Eventually([&] { return IsUp(); }));
  EXPECT_TRUE(Must(tier_->LineagesOf({&kScope, 1}, Soon())).front().FollowsLossOf(before));
  EXPECT_EQ(Has(*tier_, old), Misses(4));
  const Records fresh = Numbered(*tier_, 0, 4, 70'000);
  EXPECT_EQ(Put(*tier_, fresh), Tally{.written = 4});
  EXPECT_EQ(Get(*tier_, fresh), Hits(4));
}

TEST_P(TiersRemoteContract, AnErasureDeletesWhatItSelectsAndNotesAreKept) {
  EXPECT_THAT(Must(tier_->ReadNote("note", Soon())), testing::IsEmpty());
  for (const std::string& text :
       {std::string("short"), std::string(kMiB, 'x'), std::string("again")}) {
    ASSERT_OK(tier_->WriteNote("note", text, Soon()));
    EXPECT_TRUE(Must(tier_->ReadNote("note", Soon())) == std::vector{text});
  }
  const Records doomed =
      bench::NumberedRecords(kScope, GenerationOf(*tier_), 0, std::vector<uint64_t>{10, 9 * kMiB});
  const Records kept = Numbered(*tier_, 0, 2, 1000, kOtherTenant);
  Put(*tier_, doomed);
  Put(*tier_, kept);
  const auto sweep = [&](tiers::Sweep::Action action) {
    const tiers::Amount found = Must(
        tier_->Run({action, [](const Scope& scope, const Provenance&) { return scope == kScope; },
                    [] { return true; }}));
    return std::pair(found.records, found.bytes);
  };
  EXPECT_THAT(sweep(tiers::Sweep::kCount), testing::Pair(2, 9 * kMiB + 10));
  EXPECT_EQ(Get(*tier_, doomed), Hits(2));
  EXPECT_THAT(sweep(tiers::Sweep::kErase), testing::Pair(2, 9 * kMiB + 10));
  EXPECT_THAT(sweep(tiers::Sweep::kCount), testing::Pair(0, 0));
  EXPECT_EQ(Get(*tier_, doomed) + Get(*tier_, kept), "0011");
  EXPECT_THAT(Must(tier_->ReadNote("note", Soon())), testing::ElementsAre("again"));
}

class TiersHelperContract : public TiersRemoteContract {};
INSTANTIATE_TEST_SUITE_P(Tiers, TiersHelperContract,
                         testing::Values("mooncake", "s3", "s3_encrypted"),
                         [](const auto& info) { return info.param; });

TEST_P(TiersHelperContract, AHelperThatIsKilledOrFrozenMidBatchCostsOnlyMisses) {
  const Records records = Numbered(*tier_, 0, 48, kMiB);
  ASSERT_EQ(Put(*tier_, records), Tally{.written = 48});
  for (uint64_t first = 100; const int signal : {SIGKILL, SIGSTOP}) {
    const Records more = Numbered(*tier_, first += 100, 48, kMiB);
    const uint64_t written = tier_->GetReport().written_bytes;
    const absl::Time deadline = absl::Now() + absl::Seconds(3);
    std::jthread writer(
        [&] { tier_->Write(RecordSet(more).Fill().records(), WriteMode::kBehind, deadline); });
    std::jthread reader([&] {
      for (std::string marks = Hits(48); marks == Hits(48);) {
        marks = Get(*tier_, records, deadline);
        EXPECT_EQ(marks.find('X'), std::string::npos);
      }
    });
    while (tier_->GetReport().written_bytes == written && absl::Now() < deadline)
      std::this_thread::yield();
    helped_->helper->process().Signal(signal);
    writer.join();
    reader.join();
    EXPECT_FALSE(IsUp());

    helped_->helper->process().Signal(SIGCONT);
    if (signal == SIGKILL) Must(helped_->helper->Restart());
    EXPECT_TRUE(Eventually([&] { return Get(*tier_, records) == Hits(48); }));
    EXPECT_EQ(Get(*tier_, more).find('X'), std::string::npos);
  }
}

}  // namespace
}  // namespace kvdepot::test::stores
