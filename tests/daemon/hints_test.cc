// Retain and release hints. tier_fetches_test.cc has the prefetch hint.

#include "tests/support/hybrid_worker.h"
#include "tests/support/lower_tier_test.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kChunkBytes = 16384;  // So a pool of 1 MiB holds 64.

class TiersHints : public LowerTierTest {
 protected:
  void Start(const std::string& settings = "host_pool.eviction: lru") {
    StartDaemon("1MiB", settings);
  }
  static uint32_t Applied(std::future<Hit> hint) {
    const Hit hit = hint.get();
    Must(hit.status);
    EXPECT_EQ(hit.lease, 0);
    return hit.chunks;
  }
  // Three pools of new prompts, each of which must be stored whole.
  void Flood(Worker& worker) {
    for (int i = 0; i < 24; ++i)
      ASSERT_EQ(worker.Store(PromptKeys(++prompts_, 8)).stored_objects, 8);
  }

 private:
  uint64_t prompts_ = 1000;
};
ON_THE_HOST(TiersHints);

TEST_P(TiersHints, ARetainedPromptOutlastsAFloodUntilItIsReleasedOrExpires) {
  Start();
  Worker worker = NewWorker();
  EXPECT_EQ(Applied(worker.client().Retain("before", PromptKeys(1, 10), 1h)), 0);
  for (const uint64_t prompt : {1, 2, 3, 4}) worker.Store(PromptKeys(prompt, 10));
  EXPECT_EQ(Applied(worker.client().Retain("after", PromptKeys(2, 6), 1h)), 6);
  Applied(worker.client().Retain("after", PromptKeys(4, 10), 1ms));  // It does not shorten.
  Applied(worker.client().Retain("brief", PromptKeys(3, 10), 1ms));
  ASSERT_TRUE(Eventually([&] { return Holdings().retentions() == 2; }));
  EXPECT_EQ(Holdings().retained_bytes(), 26 * kChunkBytes);
  EXPECT_THAT(Cli({"status"}), Exits(0, "retained   416 KiB for 2 hints"));

  Flood(worker);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 10)), 10);
  EXPECT_EQ(worker.Restore(PromptKeys(2, 10)), 6);
  EXPECT_EQ(worker.Restore(PromptKeys(3, 10)), 0);
  EXPECT_EQ(worker.Restore(PromptKeys(4, 10)), 10);

  // Another engine of the namespace may release, and another tenant may not.
  Applied(NewWorkerOf("other").client().ReleaseRetained("before"));
  Applied(NewWorker().client().ReleaseRetained("after"));
  EXPECT_EQ(worker.Restore(PromptKeys(4, 10)), 10);
  Flood(worker);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 10)), 10);
  EXPECT_EQ(worker.Restore(PromptKeys(2, 10)) + worker.Restore(PromptKeys(4, 10)), 0);
}

TEST_P(TiersHints, HintsForEverythingStopNoStoreAndKeepAtMostHalfOfThePool) {
  Start();
  Worker worker = NewWorker();
  for (uint64_t prompt = 1; prompt <= 16; ++prompt) {
    Applied(worker.client().Retain(std::to_string(prompt), PromptKeys(prompt, 8), 1h));
    ASSERT_EQ(worker.Store(PromptKeys(prompt, 8)).stored_objects, 8);
  }
  EXPECT_EQ(Holdings().retained_bytes(), 64 * kChunkBytes);
  Flood(worker);
  EXPECT_EQ(Holdings().retained_bytes(), 32 * kChunkBytes);
  for (uint64_t prompt = 13; prompt <= 16; ++prompt)
    EXPECT_EQ(worker.Restore(PromptKeys(prompt, 8)), 8);
  // What is retained goes too, if a store has no other room.
  EXPECT_EQ(worker.Store(PromptKeys(100, 64)).stored_objects, 64);
}

TEST_P(TiersHints, ATenantRetainsWithinItsQuotaAndCannotSpoilAnothersHints) {
  Start("host_pool.eviction: lru\ntenants: {small: {quota: 256KiB}, greedy: {}}");
  Worker small = NewWorkerOf("small");
  Worker greedy = NewWorkerOf("greedy");
  Applied(small.client().Retain("all", PromptKeys(1, 40), 1h));
  EXPECT_EQ(small.Store(PromptKeys(1, 40)).stored_objects, 16);
  Flood(small);
  for (uint64_t prompt = 1; prompt <= 16; ++prompt) {
    Applied(greedy.client().Retain("all", PromptKeys(prompt, 8), 1h));
    greedy.Store(PromptKeys(prompt, 8));
  }
  Flood(greedy);
  EXPECT_EQ(small.Restore(PromptKeys(1, 40)), 8);
  EXPECT_EQ(Holdings().retained_bytes(), (8 + 16) * kChunkBytes);
}

TEST_P(TiersHints, AFullPoolTakesWhatIsRetainedAndKeepsItAgainstAHotLoop) {
  Start("");
  Worker worker = NewWorker();
  const auto loop = [&] {
    for (uint64_t request = 0; request < 200; ++request) {
      const std::vector<Key> keys = PromptKeys(100 + request % 12, 8);
      if (worker.HitChunks(keys) < 8) worker.Store(keys);
    }
  };
  loop();
  ASSERT_GT(Status().counters().declined_objects(), 0);
  Applied(worker.client().Retain("name", PromptKeys(1, 24), 1h));
  EXPECT_EQ(worker.Store(PromptKeys(1, 24)).stored_objects, 24);
  loop();
  EXPECT_EQ(worker.Restore(PromptKeys(1, 24)), 24);
}

TEST_P(TiersHints, ItKeepsTheWindowAtItsEndInEveryRank) {
  Start();
  std::vector<HybridWorker> ranks;
  for (const uint32_t rank : {0, 1}) {
    ranks.emplace_back(backend(), std::vector<GroupShape>{{}, {.window = 32}}, 16, socket(),
                       [=](ClientOptions& options) {
                         options.name_space.ranks = 2;
                         options.instance = "engine";
                         options.rank = rank;
                       });
  }
  for (HybridWorker& rank : ranks) rank.Store(PromptKeys(1, 10));
  EXPECT_EQ(Applied(ranks[0].client().Retain("head", PromptKeys(1, 5), 1h)), 5);
  for (uint64_t prompt = 2; prompt < 12; ++prompt) {
    for (HybridWorker& rank : ranks) rank.Store(PromptKeys(prompt, 8));
  }
  EXPECT_EQ(ranks[1].HitChunks(PromptKeys(1, 10)), 5);
}

TEST_P(TiersHints, APurgeAndAResizeTreatItLikeAnyOther) {
  StartDaemon("4MiB", "host_pool.eviction: lru\nhost_pool.segment_size: 2MiB");
  Worker worker = NewWorker();
  Flood(worker);
  worker.Store(PromptKeys(1, 16));
  Applied(worker.client().Retain("name", PromptKeys(1, 16), 1h));
  Flood(worker);
  ASSERT_THAT(Cli({"resize", "2MiB"}), Exits(0, ""));
  Flood(worker);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 16)), 16);
  ASSERT_THAT(Cli({"purge", "pretend", "--yes"}), Exits(0, ""));
  EXPECT_EQ(worker.Restore(PromptKeys(1, 16)), 0);
  EXPECT_EQ(Holdings().retained_bytes(), 0);
}

TEST_P(TiersHints, WhatIsRetainedIsWrittenThoughTheBudgetIsSpent) {
  StartDaemon("16MiB", "disk: {path: disk, size: 64MiB, daily_writes: 24MiB}");
  Worker worker = NewWorker();
  worker.Store(PromptKeys(0, 59));
  Settle();
  NewWorkerOf("", "large", kLargeModel, 2).Store(PromptKeys(0, 1));
  ASSERT_TRUE(Eventually([&] { return TierState().dropped_objects() == 1; }));
  for (const uint64_t prompt : {1, 2}) worker.Store(PromptKeys(prompt, 2));
  ASSERT_TRUE(Eventually([&] { return TierState().dropped_objects() == 5; }));
  Applied(worker.client().Retain("name", PromptKeys(1, 2), 1h));
  Applied(worker.client().Retain("name", PromptKeys(3, 2), 1h));
  worker.Store(PromptKeys(3, 2));
  ASSERT_TRUE(Eventually([&] { return TierState().written_objects() == 63; }));

  worker.Detach();
  Restart(SIGKILL);
  worker.Attach(socket());
  for (const uint64_t prompt : {1, 2, 3})
    EXPECT_EQ(worker.Restore(PromptKeys(prompt, 2)), prompt == 2 ? 0 : 2);
}

TEST_P(TiersHints, ABadHintIsRefusedWithItsCause) {
  Start();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 4);
  const auto error_of = [](std::future<Hit> hint) { return hint.get().status.ToString(); };
  using testing::HasSubstr;
  EXPECT_THAT(error_of(worker.client().Retain("", keys, 1h)), HasSubstr("name has 0 bytes"));
  EXPECT_THAT(error_of(worker.client().ReleaseRetained(std::string(1025, 'x'))),
              HasSubstr("give from 1 to 1024"));
  for (const std::chrono::hours time : {0h, -1h, 25h, 100000h}) {
    EXPECT_THAT(error_of(worker.client().Retain("name", keys, time)), HasSubstr("to 24 hours"));
  }
  for (const double rate : {-1.0, std::nan(""), HUGE_VAL}) {
    EXPECT_THAT(error_of(worker.client().Lookup(keys, {.prefill_tokens_per_second = rate})),
                HasSubstr("give a rate"));
  }
  RawClient raw(socket(), worker.kv().Options());
  Must(raw.Attach());
  v1::HintRequest hint;
  hint.set_attachment(raw.attachment());
  EXPECT_THAT(raw.Call(&v1::Cache::Stub::Hint, hint).status().ToString(), HasSubstr("no action"));
  hint.mutable_prefetch()->set_keys("short");
  EXPECT_THAT(raw.Call(&v1::Cache::Stub::Hint, hint).status().ToString(),
              HasSubstr("prefetch.keys has 5 bytes"));
  EXPECT_EQ(Holdings().retentions(), 0);
}

}  // namespace
}  // namespace kvdepot::test
