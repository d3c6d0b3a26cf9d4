// What the lower tiers are given to keep, and how that is counted.

#include "common/limits.h"
#include "tests/support/hybrid_worker.h"
#include "tests/support/lower_tier_test.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using testing::ContainsRegex;

class TiersWrites : public LowerTierTest {
 protected:
  // It has room for 250 blocks of kSmallModel.
  static std::string SmallDisk(const std::string& folder = "disk") {
    return fmt::format("disk: {{path: {}, size: 4MiB}}\n", folder);
  }
  void Start(const std::string& settings, const std::string& pool = "16MiB") {
    StartDaemon(pool, "fetch_timeout: 20s\n" + settings);
  }

  std::vector<HybridWorker> Engine(const std::vector<GroupShape>& groups, uint32_t ranks = 1) {
    std::vector<HybridWorker> workers;
    workers.reserve(ranks);
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      workers.emplace_back(backend(), groups, 200, socket(), [=](ClientOptions& options) {
        options.name_space.ranks = ranks;
        options.instance = "engine";
        options.rank = rank;
      });
    }
    return workers;
  }
  // As an engine does that still has the chunks before `first` on its GPU.
  static void StoreFrom(HybridWorker& worker, std::span<const Key> keys, uint32_t first) {
    Must(worker.Store(keys, first, worker.Consecutive(1, keys.size() - first), true).status);
  }

  uint64_t Dropped(const std::string& reason) const {
    const v1::TierStatus tier = TierState();
    const auto found = std::ranges::find(tier.dropped(), reason, &v1::DroppedObjects::reason);
    if (found == tier.dropped().end()) throw std::runtime_error("no such reason: " + reason);
    return found->objects();
  }

  // Stores a new chat behind prompt 1, having hit that.
  std::vector<Key> Chat(HybridWorker& worker) {
    std::vector<Key> keys = PromptKeys(1, 16);
    EXPECT_EQ(worker.HitChunks(keys), 16);
    std::ranges::copy(PromptKeys(++chats_, 4), std::back_inserter(keys));
    StoreFrom(worker, keys, 16);
    return keys;
  }
  // Returns once the daemon has written to the cluster as that is now.
  void AwaitCluster(HybridWorker& worker) {
    ASSERT_TRUE(Eventually([&] { return Cli({"flush"}).code == 0; }, absl::Minutes(1)));
    const uint64_t before = TierState().written_objects();
    StoreFrom(worker, PromptKeys(++chats_, 1), 0);
    ASSERT_TRUE(Eventually([&] { return TierState().written_objects() > before; }));
  }
  static HybridWorker WorkerAt(const std::string& socket) { return {backend(), {{}}, 64, socket}; }

  uint64_t chats_ = 100;
};
ON_THE_HOST(TiersWrites);

// Failure case 58.
TEST_P(TiersWrites, ACleanStopOrFlushOfALargerPoolLeavesNoLessThanAKill) {
  Start("");
  for (const uint32_t length : {8, 32, 60}) {
    const uint64_t prompts = 500 / length;
    uint32_t after_kill = 0;
    for (const std::string ending : {"kill", "stop", "flush"}) {
      SCOPED_TRACE(fmt::format("{} with prompts of {}", ending, length));
      RestartWith(SmallDisk(fmt::format("{}{}", ending, length)));
      Worker worker = NewWorker();
      for (uint64_t prompt = 0; prompt < prompts; ++prompt)
        worker.Store(PromptKeys(prompt, length));
      Settle();
      worker.Detach();
      if (ending == "flush") {
        EXPECT_THAT(Cli({"flush"}).output,
                    ContainsRegex("Left out of the disk tier: [0-9]+ objects .no_room: disk.size"));
      }
      Restart(ending == "stop" ? SIGTERM : SIGKILL);

      worker.Attach(socket());
      uint32_t hits = 0;
      for (uint64_t prompt = 0; prompt < prompts; ++prompt)
        hits += worker.Restore(PromptKeys(prompt, length));
      EXPECT_EQ(worker.Restore(PromptKeys(prompts - 1, length)), length);
      if (ending == "kill") {
        after_kill = hits;
        EXPECT_GE(hits, 250 - length);
      } else {
        EXPECT_GE(hits, after_kill);
        EXPECT_EQ(hits, TierState().objects());  // No tail is without its head.
      }
    }
  }
}

// Failure case 58.
TEST_P(TiersWrites, APromptLongerThanTheDiskKeepsItsHeadInEveryRankAndGroup) {
  Start("");
  const std::vector<GroupShape> groups = {{}, {.replica_of = 0}};
  const std::vector<Key> keys = PromptKeys(1, 192);  // Of three objects each, so 83 fit.
  for (const int signal : {SIGKILL, SIGTERM}) {
    for (const uint32_t step : {192, 16}) {
      SCOPED_TRACE(fmt::format("signal {}, steps of {}", signal, step));
      RestartWith(SmallDisk(fmt::format("disk{}-{}", signal, step)));
      for (HybridWorker& rank : Engine(groups, 2)) {
        for (uint32_t first = 0; first < keys.size(); first += step)
          StoreFrom(rank, std::span(keys).first(first + step), first);
        Settle();
      }
      EXPECT_GT(Dropped("no_room"), 0);
      Restart(signal);
      EXPECT_GE(Engine(groups, 2)[0].HitChunks(keys), signal == SIGKILL ? 78 : 83);
    }
  }
}

TEST_P(TiersWrites, AFlushOfALargerPoolKeepsTheWindowsAndStatesOfTheLastUsedPrompts) {
  Start(SmallDisk());
  const std::vector<GroupShape> groups = {{}, {.window = 40}, {.recurrent = true}};
  {
    std::vector<HybridWorker> engine = Engine(groups);
    for (uint64_t prompt = 0; prompt < 20; ++prompt)
      Must(engine[0].Store(PromptKeys(prompt, 20)).status);
    EXPECT_EQ(engine[0].HitChunks(PromptKeys(0, 20)), 20);
  }
  Restart();
  std::vector<HybridWorker> engine = Engine(groups);
  for (uint64_t prompt = 0; prompt < 20; ++prompt) {  // Ten fit, with 20 + 3 + 1 objects each.
    EXPECT_EQ(engine[0].HitChunks(PromptKeys(prompt, 20)), prompt == 0 || prompt > 10 ? 20 : 0)
        << prompt;
  }
}

TEST_P(TiersWrites, AConversationKeepsItsHeadThroughManyLapsAndNothingIsWrittenTwice) {
  Start(SmallDisk(), "32MiB");
  const std::vector<Key> keys = PromptKeys(0, 60);
  {
    std::vector<HybridWorker> engine = Engine({{}});
    for (uint32_t turn = 0; turn < 15; ++turn) {
      StoreFrom(engine[0], std::span(keys).first(4 * turn + 4), 4 * turn);
      Settle();
      StoreFrom(engine[0], PromptKeys(turn + 1, 100), 0);
      ASSERT_TRUE(Eventually([&] { return TierState().written_objects() >= 104 * (turn + 1); }));
    }
  }
  EXPECT_EQ(TierState().written_objects(), 15 * 104);
  Restart(SIGKILL);
  EXPECT_EQ(Engine({{}})[0].HitChunks(keys), 60);
}

TEST_P(TiersWrites, ATailIsWrittenOnlyIfTheTierHasOrGetsItsHead) {
  Start(SmallDisk());
  StoreFrom(Engine({{}})[0], PromptKeys(1, 8), 0);
  Restart();
  {
    std::vector<HybridWorker> engine = Engine({{}});
    for (const uint64_t prompt : {1, 2}) StoreFrom(engine[0], PromptKeys(prompt, 20), 8);
  }
  Settle();
  EXPECT_EQ(TierState().written_objects(), 12);
  EXPECT_EQ(Dropped("no_head"), 12);
  StoreFrom(Engine({{}})[0], PromptKeys(2, 8), 0);
  EXPECT_TRUE(Eventually([&] { return TierState().written_objects() == 12 + 20; }));
  Restart(SIGKILL);
  for (const uint64_t prompt : {1, 2})
    EXPECT_EQ(Engine({{}})[0].HitChunks(PromptKeys(prompt, 20)), 20);
}

TEST_P(TiersWrites, ASpentBudgetGoesToWhatIsHitAndLeavesNoChunkThatCannotHit) {
  Start("disk: {path: disk, size: 64MiB, daily_writes: 24MiB}");  // 64 small blocks at once.
  Worker worker = NewWorker();
  worker.Store(PromptKeys(0, 60));
  Settle();
  NewWorkerOf("", "large", kLargeModel, 2).Store(PromptKeys(0, 1));
  ASSERT_TRUE(Eventually([&] { return Dropped("over_budget") == 1; }));
  for (uint64_t prompt = 1; prompt <= 10; ++prompt) worker.Store(PromptKeys(prompt, 4));
  ASSERT_TRUE(Eventually([&] { return Dropped("over_budget") == 41; }));
  EXPECT_EQ(worker.HitChunks(PromptKeys(7, 4)), 4);
  ASSERT_TRUE(Eventually([&] { return TierState().written_objects() == 64; }));

  worker.Detach();
  Restart(SIGKILL);
  worker.Attach(socket());
  EXPECT_EQ(worker.Restore(PromptKeys(0, 60)) + worker.Restore(PromptKeys(7, 4)), 64);
}

// Failure case 60. The server is stopped, so the pool turns over before any write ends.
TEST_P(TiersWrites, WhatATierIsTooSlowForIsCountedAndWhatItGetsCanHit) {
  Start(OnCluster() + "cluster.timeout: 5s\nhost_pool.eviction: lru", "1MiB");
  Worker worker = NewWorker();
  server_->process().Signal(SIGSTOP);
  for (uint64_t prompt = 0; prompt < 20; ++prompt) worker.Store(PromptKeys(prompt, 16));
  EXPECT_EQ(TierState().offered_objects(), 320);  // Though the first write has not ended.
  server_->process().Signal(SIGCONT);
  Settle();
  const v1::TierStatus tier = TierState();
  EXPECT_EQ(tier.offered_objects(), 320);
  EXPECT_EQ(tier.written_objects() + tier.dropped_objects(), 320);
  EXPECT_GE(Dropped("evicted"), 320 - 2 * 64);
  EXPECT_THAT(Cli({"status"}).output,
              ContainsRegex("320 objects offered: [0-9]+ written, 0 present, 0 queued, [0-9]+ "
                            "dropped: [0-9]+ evicted"));
  EXPECT_EQ(CliJson({"status"})["tiers"][0]["dropped"][0]["objects"], Dropped("evicted"));
  EXPECT_THAT(Cli({"flush"}),
              Exits(0, fmt::format("Dropped before this flush by the cluster tier: {} objects "
                                   "(evicted: they left the host pool",
                                   Dropped("evicted"))));
  EXPECT_EQ(CliJson({"flush"})["left_out"], Json::array());

  Peer peer(OnCluster());
  uint64_t hits = 0;
  for (uint64_t prompt = 0; prompt < 20; ++prompt)
    hits += peer.worker.Restore(PromptKeys(prompt, 16));
  EXPECT_EQ(hits, TierState().written_objects());
  EXPECT_EQ(peer.worker.Restore(PromptKeys(19, 16)), 16);
}

// Failure case 60.
TEST_P(TiersWrites, EachObjectOfABurstIsWrittenOnceOrCountedWithItsReason) {
  Start("disk: {path: disk, size: 512MiB}", "64MiB");
  Worker worker = NewWorker(kLargeModel, 12);
  for (uint64_t prompt = 0; prompt < 30; ++prompt) worker.Store(PromptKeys(prompt, 12));
  const Json flushed = CliJson({"flush"});
  const v1::TierStatus tier = TierState();
  EXPECT_EQ(tier.written_objects(), tier.objects());
  EXPECT_EQ(tier.written_objects() + tier.dropped_objects(), 360);
  EXPECT_EQ(tier.offered_objects(), 360 + tier.present_objects());
  uint64_t left_out = 0;
  for (const Json& some : flushed.at("left_out")) left_out += some.at("objects").get<uint64_t>();
  EXPECT_EQ(left_out, tier.dropped_objects());
  uint64_t hits = 0;
  for (uint64_t prompt = 0; prompt < 30; ++prompt) hits += worker.Restore(PromptKeys(prompt, 12));
  EXPECT_EQ(hits, tier.written_objects());
}

// Failure case 62.
TEST_P(TiersWrites, AClusterThatRestartsEmptyFillsAgainFromWhatIsHit) {
  Start(OnCluster());
  HybridWorker worker = WorkerAt(socket());
  StoreFrom(worker, PromptKeys(1, 16), 0);
  for (const int seconds_down : {0, 6}) {
    Chat(worker);
    Flush();
    server_->Kill();
    absl::SleepFor(absl::Seconds(seconds_down));
    Must(server_->Restart());
    const Peer peer(OnCluster());
    HybridWorker other = WorkerAt(peer.daemon->socket());
    std::vector<Key> chat;
    EXPECT_TRUE(Eventually([&] {
      if (!chat.empty() && other.HitChunks(chat) == 20) return true;
      chat = Chat(worker);
      absl::SleepFor(absl::Milliseconds(200));
      return false;
    })) << seconds_down;
  }
}

// Failure case 62.
TEST_P(TiersWrites, APurgeHoldsThoughTheClusterThenRestartsEmpty) {
  Start(OnCluster());
  HybridWorker worker = WorkerAt(socket());
  for (const bool sees_the_purge : {true, false}) {
    SCOPED_TRACE(sees_the_purge);
    const std::vector<Key> keys = PromptKeys(sees_the_purge ? 2 : 1, 16);
    StoreFrom(worker, keys, 0);
    Flush();
    {
      const Peer peer(OnCluster());
      if (!sees_the_purge) FreezeDaemon();
      EXPECT_EQ(peer.Cli("purge --all --yes").code, 0);
    }
    Must(server_->Restart());
    ThawDaemon();
    AwaitCluster(worker);
    if (sees_the_purge) {
      EXPECT_EQ(worker.HitChunks(keys), 0);
      Flush();
    } else {
      Chat(worker);
      EXPECT_THAT(Cli({"flush"}), Exits(0, "(purged: "));
    }
    const Peer fresh(OnCluster());
    EXPECT_EQ(WorkerAt(fresh.daemon->socket()).HitChunks(keys), 0);
  }
}

TEST_P(TiersWrites, APurgeFailsIfTheClusterLosesItBeforeOthersCanSeeIt) {
  Start(OnCluster());
  NewWorker().Store(PromptKeys(1, 4));
  auto purge = InBackground([&] { return Cli({"purge", "--all", "--yes"}); });
  ASSERT_TRUE(Eventually([&] { return Holdings().objects() == 0; }));
  Must(server_->Call({"FLUSHALL"}));
  EXPECT_THAT(purge.get(), Exits(1, "lost its keys before all daemons had seen the purge"));
}

}  // namespace
}  // namespace kvdepot::test
