// Long hits from the lower tiers, the fetches that are given up, and the prefetch hint.

#include "common/limits.h"
#include "tests/support/lower_tier_test.h"

namespace kvdepot::test {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kChunks = 160;  // Of 1 MiB, so a fetch takes three batches.
constexpr uint64_t kTokens = uint64_t{16} * kChunks;

class TiersFetches : public LowerTierTest {
 protected:
  // Leaves `keys_` in the tier alone.
  Worker StartWithPromptBelow(const std::string& settings, const std::string& pool = "256MiB") {
    StartDaemon("256MiB", settings);
    NewWorker(kLargeModel, kChunks).Store(keys_);
    Flush();
    std::ofstream(daemon().folder() / "settings.yaml") << "host_pool.size: " << pool << "\n"
                                                       << settings;
    Restart(SIGKILL);
    return NewWorker(kLargeModel, kChunks);
  }
  std::string SlowCluster() { return OnCluster() + "cluster.timeout: 5s\n"; }

  std::unique_ptr<Client> NewClient(Worker& worker, const Worker::Edit& edit) {
    ClientOptions options = worker.kv().Options();
    options.socket = socket();
    edit(options);
    std::unique_ptr<Client> client = Must(Client::Create(options));
    Must(client->WaitUntilAttached(1min));
    return client;
  }
  // The server answers whether it has a record, but holds every read back until the next call.
  void HoldReads(bool hold) {
    Must(server_->Call(hold ? PrivateServer::Words{"CLIENT", "PAUSE", "60000", "WRITE"}
                            : PrivateServer::Words{"CLIENT", "UNPAUSE"}));
  }
  void AwaitHeldRead() {
    ASSERT_TRUE(Eventually([&] { return Must(server_->Info("blocked_clients")) != "0"; }));
  }

  // As "reason: fetches, tokens".
  std::string Abandoned() const {
    const v1::Counters counters = Status().counters();
    std::string text;
    for (const v1::AbandonedFetches& some : counters.abandoned_fetches()) {
      if (some.fetches() > 0)
        text += fmt::format("{}: {}, {}", some.reason(), some.fetches(), some.tokens());
    }
    return text;
  }

  const std::vector<Key> keys_ = PromptKeys(1, kChunks);
};
ON_THE_HOST(TiersFetches);

TEST_P(TiersFetches, WithDefaultTimeoutsAHitArrivesWholeThoughTheTierTakesSeconds) {
  Worker worker = StartWithPromptBelow(SlowCluster());
  const auto usual = NewClient(worker, [](ClientOptions&) {});
  HoldReads(true);
  std::future<Hit> lookup = usual->Lookup(keys_);
  AwaitHeldRead();
  EXPECT_EQ(lookup.wait_for(2500ms), std::future_status::timeout);
  HoldReads(false);
  const Hit hit = lookup.get();
  EXPECT_OK(hit.status);
  EXPECT_EQ(hit.chunks, kChunks);
  EXPECT_EQ(worker.Restore(keys_), kChunks);
  EXPECT_EQ(TierState().hit_tokens(), kTokens);
  EXPECT_EQ(Abandoned(), "");
}

TEST_P(TiersFetches, ATimeoutThatTheCallerSetsStillHoldsAndIsCounted) {
  Worker worker = StartWithPromptBelow(SlowCluster());
  const auto older = NewClient(worker, [](ClientOptions& options) { options.lookup_timeout = 2s; });
  const auto newer = NewClient(worker, [](ClientOptions& options) { options.fetch_timeout = 2s; });
  HoldReads(true);
  std::array lookups = {older->Lookup(keys_), newer->Lookup(keys_)};
  for (std::future<Hit>& lookup : lookups) {
    const Hit hit = lookup.get();
    EXPECT_OK(hit.status);
    EXPECT_EQ(hit.chunks, 0);
  }
  HoldReads(false);
  EXPECT_EQ(Abandoned(), fmt::format("timeout: 2, {}", 2 * kTokens));
  EXPECT_THAT(Cli({"status"}), Exits(0, "2 given up as timeout, which left 5,120 tokens"));
}

TEST_P(TiersFetches, AFrozenDaemonEndsALongLookupAndIsUsedAgainWhenItThaws) {
  Worker worker = StartWithPromptBelow(kOnDisk);
  const auto usual = NewClient(worker, [](ClientOptions&) {});
  for (int round = 0; round < 2; ++round) {
    FreezeDaemon();
    std::future<Hit> prefetch = usual->Prefetch(keys_);
    EXPECT_EQ(usual->Lookup(keys_).get().status.code(), StatusCode::kDeadlineExceeded);
    EXPECT_EQ(prefetch.get().status.code(), StatusCode::kDeadlineExceeded);
    EXPECT_EQ(usual->Lookup(keys_).get().status.code(), StatusCode::kUnavailable);
    ThawDaemon();
    EXPECT_TRUE(Eventually([&] { return usual->Lookup(keys_).get().chunks == kChunks; }));
  }
}

TEST_P(TiersFetches, LookupsAndPrefetchesOfOnePrefixReadItOnce) {
  Worker worker = StartWithPromptBelow(kOnDisk);
  std::vector<std::future<Hit>> lookups;
  lookups.push_back(worker.client().Prefetch(keys_));
  for (uint64_t question = 2; question < 10; ++question) {
    std::vector<Key> keys = keys_;
    std::ranges::copy(PromptKeys(question, 2), std::back_inserter(keys));
    lookups.push_back(worker.client().Lookup(keys));
  }
  for (std::future<Hit>& lookup : lookups) EXPECT_EQ(lookup.get().chunks, kChunks);
  EXPECT_EQ(TierState().read_bytes(), kChunks * kMiB);
  EXPECT_EQ(worker.Restore(keys_), kChunks);
  EXPECT_EQ(Abandoned(), "");
}

TEST_P(TiersFetches, AFetchIsGivenUpOnlyIfTheEngineIsMeasuredToBeFaster) {
  Worker worker = StartWithPromptBelow(kOnDisk);
  const auto hit_at = [&](std::span<const Key> keys, double rate) {
    return worker.client().Lookup(keys, {.prefill_tokens_per_second = rate}).get().chunks;
  };
  // At 64 KiB a token, these engines make KV at 3 MB/s and at 65 TB/s.
  EXPECT_EQ(hit_at(std::span(keys_).first(60), 50), 60);
  EXPECT_GT(TierState().read_bytes_per_second(), 0);
  EXPECT_EQ(hit_at(keys_, 1e9), 60);
  EXPECT_EQ(TierState().read_bytes(), 60 * kMiB);
  EXPECT_EQ(Abandoned(), fmt::format("too_slow: 1, {}", 100 * 16));
  EXPECT_EQ(hit_at(keys_, 50), kChunks);
}

TEST_P(TiersFetches, ATierThatStallsCostsNoMoreThanRecomputing) {
  Worker worker = StartWithPromptBelow(SlowCluster());
  HoldReads(true);
  EXPECT_EQ(worker.client().Lookup(keys_, {.prefill_tokens_per_second = kTokens}).get().chunks, 0);
  HoldReads(false);
  EXPECT_EQ(Abandoned(), fmt::format("too_slow: 1, {}", kTokens));
}

TEST_P(TiersFetches, APromptThatIsLongerThanThePoolBringsItsHead) {
  Worker worker = StartWithPromptBelow(kOnDisk, "100MiB");
  EXPECT_EQ(worker.Restore(keys_), 100);
  EXPECT_EQ(Abandoned(), fmt::format("no_room: 1, {}", 60 * 16));
}

TEST_P(TiersFetches, AfterAPrefetchTheHitNeedsNoTier) {
  Worker worker = StartWithPromptBelow(OnCluster());
  const Hit prefetched = worker.client().Prefetch(PromptKeys(1, kChunks + 5)).get();
  EXPECT_EQ(prefetched.chunks, kChunks);
  EXPECT_EQ(Holdings().leases() + Status().counters().lookup_tokens(), 0);
  server_->Kill();
  EXPECT_EQ(worker.Restore(keys_), kChunks);
  EXPECT_EQ(TierState().hit_tokens(), 0);

  ASSERT_THAT(Cli({"purge", "pretend", "--yes"}), Exits(1, "the others are purged"));
  EXPECT_EQ(worker.client().Prefetch(keys_).get().chunks, 0);
}

TEST_P(TiersFetches, WhatADrainInterruptsIsCounted) {
  Worker worker = StartWithPromptBelow(SlowCluster());
  HoldReads(true);
  const std::string before = Must(server_->Info("cmdstat_exists"));
  std::future<Hit> prefetch = worker.client().Prefetch(keys_);
  ASSERT_TRUE(Eventually([&] { return Must(server_->Info("cmdstat_exists")) != before; }));
  auto drain = std::async(std::launch::async, [&] { return Cli({"drain"}); });
  ASSERT_TRUE(Eventually([&] { return Status().state() == "draining"; }));
  EXPECT_EQ(worker.client().Prefetch(keys_).get().status.code(), StatusCode::kUnavailable);
  HoldReads(false);
  const uint32_t cached = prefetch.get().chunks;
  EXPECT_LT(cached, kChunks);
  EXPECT_EQ(Abandoned(), fmt::format("cancelled: 1, {}", (kChunks - cached) * 16));
  EXPECT_EQ(drain.get().code, 0);
}

}  // namespace
}  // namespace kvdepot::test
