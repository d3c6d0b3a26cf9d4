// The cluster tier on three primaries with replicas.

#include <csignal>
#include <thread>

#include "server/tiers/cluster/router.h"
#include "tests/support/redis.h"
#include "tests/tiers/tier_test.h"

namespace kvdepot::test::stores {
namespace {

// Daemon A knows all primaries, and daemon B only the first. A has written `records_`.
class TiersSharded : public testing::Test {
 protected:
  static constexpr size_t kRecords = 48;

  static std::unique_ptr<Tier> Open(std::vector<std::string> addresses) {
    return Must(tiers::OpenCluster(
        {.addresses = std::move(addresses), .timeout = std::chrono::seconds(30)}));
  }

  TiersSharded() {
    for (size_t i = 0; i < kRecords; i += 6) records_[i].bytes = 2 * kMiB;  // In several parts.
    EXPECT_EQ(Put(*a_, records_), Tally{.written = kRecords});
  }

  size_t ShardWithTokens() {
    size_t shard = 0;
    while (Must(cluster_.primary(shard).Call({"KEYS", "*tokens*"})).empty()) ++shard;
    return shard;
  }

  // How often the primaries have sent this error.
  int Errors(const std::string& name) {
    int count = 0;
    for (size_t shard = 0; shard < PrivateCluster::kShards; ++shard) {
      const std::string text = Must(cluster_.primary(shard).Info("errorstat_" + name));
      if (!text.empty()) count += std::stoi(text.substr(text.find('=') + 1));
    }
    return count;
  }

  PrivateCluster cluster_;
  const std::unique_ptr<Tier> a_ = Open(cluster_.addresses());
  const std::unique_ptr<Tier> b_ = Open({cluster_.primary(0).address()});
  Records records_ = Numbered(*a_, 0, kRecords, 10'000);
};

TEST_F(TiersSharded, AnotherDaemonHitsBeforeDuringAndAfterResharding) {
  for (const std::string key :
       {"", "123456789", "a{b}c", "a{}{b}", "a{{b}}", "}a{", "\xff{\x80}"}) {
    EXPECT_THAT(Must(cluster_.primary(0).Call({"CLUSTER", "KEYSLOT", key})),
                testing::ElementsAre(std::to_string(tiers::cluster::SlotOf(key))));
  }
  EXPECT_EQ(GenerationOf(*b_), records_[0].generation);
  EXPECT_EQ(Get(*b_, records_), Hits(kRecords));
  EXPECT_EQ(b_->GetReport().mode, "3 servers answering");
  const int redirections = Errors("MOVED");
  EXPECT_EQ(Get(*b_, records_), Hits(kRecords));
  EXPECT_EQ(Errors("MOVED"), redirections);  // It has learnt where they are.

  std::jthread reader([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) ASSERT_EQ(Get(*b_, records_), Hits(kRecords));
  });
  const size_t from = ShardWithTokens();
  cluster_.Reshard(from, (from + 1) % PrivateCluster::kShards, [&] {
    EXPECT_EQ(Get(*a_, records_), Hits(kRecords));
    EXPECT_GT(Errors("ASK"), 0);
    EXPECT_EQ(Put(*a_, records_), Tally{.present = kRecords});
    EXPECT_EQ(GenerationOf(*b_), records_[0].generation);
    // These tokens are new, so they go where their slot is going.
    Put(*a_, Numbered(*a_, 0, 8, 256, kOtherTenant));
    EXPECT_EQ(Get(*b_, Numbered(*b_, 0, 8, 256, kOtherTenant)), Hits(8));
    EXPECT_OK(a_->Purge(Breadth::kTenant, kOtherTenant, Soon()));
  });
  reader = {};
  EXPECT_EQ(Get(*a_, records_), Hits(kRecords));
  EXPECT_EQ(Get(*b_, Numbered(*b_, 0, 8, 256, kOtherTenant)), Misses(8));
  EXPECT_EQ(a_->GetReport().failures + b_->GetReport().failures, 0);
}

TEST_F(TiersSharded, RecordsAndPurgesOutliveAPrimary) {
  const size_t shard = ShardWithTokens();
  const auto seeded_with_it = Open({cluster_.primary(shard).address()});
  ASSERT_EQ(Get(*seeded_with_it, records_), Hits(kRecords));
  Put(*a_, Numbered(*a_, 0, 8, 256, kOtherTenant));

  // While the replica cannot confirm a purge, it does not succeed.
  cluster_.replica(shard).process().Signal(SIGSTOP);
  EXPECT_THAT(a_->Purge(Breadth::kTenant, kOtherTenant, absl::Now() + absl::Milliseconds(500)),
              FailsWith(StatusCode::kDeadlineExceeded, "a failover could undo"));
  cluster_.replica(shard).process().Signal(SIGCONT);
  ASSERT_OK(a_->Purge(Breadth::kTenant, kOtherTenant, Soon()));

  const std::vector<std::string> addresses = cluster_.addresses();
  cluster_.KillPrimary(shard);
  EXPECT_THAT(Get(*seeded_with_it, records_), testing::MatchesRegex("[01]*1[01]*"));
  EXPECT_TRUE(seeded_with_it->GetReport().reachable);

  cluster_.AwaitFailover(shard);
  const auto newcomer = Open(addresses);
  for (Tier* const tier : {seeded_with_it.get(), a_.get(), newcomer.get()}) {
    EXPECT_EQ(Get(*tier, records_), Hits(kRecords));
    EXPECT_EQ(GenerationOf(*tier), records_[0].generation);
    EXPECT_EQ(Get(*tier, Numbered(*tier, 0, 8, 256, kOtherTenant)), Misses(8));
  }
  EXPECT_EQ(Put(*a_, Numbered(*a_, 100, 20, 256)), Tally{.written = 20});
}

}  // namespace
}  // namespace kvdepot::test::stores
