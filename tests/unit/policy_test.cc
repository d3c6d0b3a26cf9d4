// The adaptive policy, driven as engines drive it.

#include "server/cache/policy/recent_map.h"
#include "server/cache/writer.h"
#include "tests/support/checks.h"
#include "tests/support/workloads.h"

namespace kvdepot::test {
namespace {

using bench::Trace;

constexpr size_t kPoolChunks = 1600;
constexpr size_t kChunkBytes = 256;

struct Habits {
  size_t ranks = 1;
  size_t lookups = 1;  // For each request.
  size_t chunks_per_store = 1000;
};

// An engine with a cache of its own.
class PretendEngine {
 public:
  explicit PretendEngine(const Habits& habits = {}, size_t pool_chunks = kPoolChunks,
                         size_t max_objects = SIZE_MAX)
      : habits_(habits),
        memory_(pool_chunks * habits.ranks * kChunkBytes),
        cache_(allocator_, max_objects) {
    allocator_.AddSegment(memory_, 0);
    for (uint8_t rank = 0; rank < habits.ranks; ++rank) {
      spaces_.push_back({.id = {rank}, .object_bytes = kChunkBytes});
    }
  }

  // Both return the hit rate.
  double Serve(const Trace& trace) { return Run(trace, habits_.lookups, true); }
  double LookUp(const Trace& trace) { return Run(trace, 1, false); }
  void Store(const Trace& trace) { Run(trace, 0, true); }

  cache::Cache& cache() { return cache_; }

 private:
  double Run(const Trace& trace, size_t lookups, bool stores) {
    std::vector<std::span<const cache::Space>> ranks;
    ranks.reserve(spaces_.size());
    for (const cache::Space& space : spaces_) ranks.emplace_back(&space, 1);
    double hits = 0;
    for (const bench::Prompt& prompt : trace) {
      const std::vector<Key> keys = bench::KeysOf(prompt);
      uint32_t first = 0;
      for (size_t i = 0; i < lookups; ++i) first = cache_.Lookup(ranks, keys).chunks;
      hits += first;
      for (; stores && first < keys.size(); first += habits_.chunks_per_store) {
        const size_t end = std::min(keys.size(), first + habits_.chunks_per_store);
        const cache::Chain chain{
            {keys.begin() + first, keys.begin() + end}, first, first > 0 ? keys[first - 1] : Key{}};
        for (const auto rank : ranks) {
          cache::Writer writer(cache_, rank, chain, 0);
          writer.Publish(writer.Reserve(memory_.size(), [](size_t, uint32_t) { return true; }));
        }
      }
    }
    return hits / bench::CountBlocks(trace);
  }

  const Habits habits_;
  std::vector<std::byte> memory_;
  memory::Allocator allocator_;
  cache::Cache cache_;
  std::vector<cache::Space> spaces_;
};

Trace QuestionAndFollowUp() {
  return Workloads(1).Chat({.conversations = 1500, .pause = 120, .goes_on = 1, .turns = 2});
}

TEST(TiersPolicy, PartialStoresRanksAndRepeatedLookupsDoNotPassForReuse) {
  const Trace trace = QuestionAndFollowUp();
  const double plain = PretendEngine().Serve(trace);
  EXPECT_GT(plain, 1.5 * bench::HitRate(trace, kPoolChunks, kLru));
  EXPECT_NEAR(PretendEngine({.chunks_per_store = 2}).Serve(trace), plain, 0.01);
  EXPECT_NEAR(PretendEngine({.ranks = 4, .chunks_per_store = 4}).Serve(trace), plain, 0.01);
  EXPECT_NEAR(PretendEngine({.lookups = 3}).Serve(trace), plain, 0.001);
}

TEST(TiersPolicy, ItWorksAlikeWhenTheIndexFillsBeforeThePool) {
  const Trace trace = QuestionAndFollowUp();
  EXPECT_NEAR(PretendEngine({}, 100 * kPoolChunks, kPoolChunks).Serve(trace),
              PretendEngine().Serve(trace), 0.01);
}

TEST(TiersPolicy, WithinASmallQuotaTheLeastRecentlyUsedGoes) {
  const Trace trace = QuestionAndFollowUp();
  PretendEngine engine({}, 20 * kPoolChunks);
  engine.cache().SetQuota("", kPoolChunks * kChunkBytes);
  EXPECT_NEAR(engine.Serve(trace), bench::HitRate(trace, kPoolChunks, kLru), 0.001);
}

TEST(TiersPolicy, AHotSetOfUpToThreeQuartersOfThePoolSurvivesAScan) {
  for (const size_t hot_prompts : {5, 50, 75}) {
    for (const size_t lookups : {0, 1, 2}) {
      for (const size_t earlier_conversations : {0, 500}) {
        Workloads make(1);
        PretendEngine engine({.lookups = lookups, .chunks_per_store = 8});
        engine.Serve(make.Chat({earlier_conversations, /*pause=*/20, /*goes_on=*/0.5}));
        const Trace hot = make.Scan(hot_prompts, kPoolChunks / 100);
        for (int round = 0; round < 3; ++round) {
          engine.LookUp(hot);
          engine.Store(hot);
        }
        engine.Serve(make.Scan(300, kPoolChunks / 100));
        EXPECT_GE(engine.LookUp(hot), 0.9)
            << hot_prompts << " " << lookups << " " << earlier_conversations;
      }
    }
  }
}

TEST(TiersPolicy, AHotSetThatIsNoLongerUsedMakesWayForTheNext) {
  Workloads make(1);
  PretendEngine engine;
  for (int set = 0; set < 3; ++set) {
    const Trace hot = make.Scan(90, kPoolChunks / 100);
    for (int round = 0; round < 3; ++round) engine.Serve(hot);
    EXPECT_EQ(engine.Serve(hot), 1) << set;
  }
}

TEST(TiersPolicy, BatchesThatAreReadOnceAreTakenForAScanOnlyAtFirst) {
  Workloads make(1);
  PretendEngine engine;
  for (int round = 0; round < 40; ++round) {
    const Trace batch = make.Scan(70, kPoolChunks / 100);
    engine.Serve(batch);
    const double hit_rate = engine.Serve(batch);
    if (round >= 5) {
      EXPECT_GT(hit_rate, 0.99) << round;
    }
  }
}

TEST(TiersPolicy, ItKnowsANextTurnFromABranchAndFromAnotherTenantsPrompt) {
  const auto policy = cache::Policy::Create(kAdaptive);
  const auto last_turn = [&](uint64_t scope, const bench::Prompt& prompt) {
    const std::vector<Key> keys = bench::KeysOf(prompt);
    policy->OnLookup(scope, keys, 0);
    return cache::TurnOf(policy->OnStore(scope, nullptr, keys).back());
  };
  EXPECT_EQ(last_turn(1, {1, 2}), 0);
  EXPECT_EQ(last_turn(1, {1, 2, 3}), 1);
  EXPECT_EQ(last_turn(1, {1, 2, 3, 4}), 2);
  EXPECT_EQ(last_turn(1, {1, 5}), 0);
  EXPECT_EQ(last_turn(2, {1, 2, 3, 4, 6}), 0);

  // What the engine generates belongs to the turn.
  const std::vector<Key> keys = bench::KeysOf({4, 7});
  EXPECT_EQ(cache::TurnOf(policy->OnStore(1, &keys[0], std::span(keys).last(1))[0]), 2);
}

TEST(TiersPolicy, TheHistoryKeepsTheLatestAndHandsBackAllThatItForgets) {
  constexpr size_t kGeneration = cache::RecentMap<int>::kGeneration;
  constexpr size_t kKeys = 7 * kGeneration / 2;
  cache::RecentMap<int> map;
  size_t forgotten = 0;
  for (uint64_t key = 0; key < kKeys; ++key) map.Put(key, 0, [&](int) { ++forgotten; });
  size_t kept = 0;
  while (map.Find(kKeys - 1 - kept) != nullptr) ++kept;
  EXPECT_GE(kept, kGeneration);
  EXPECT_LT(kept, 2 * kGeneration);
  EXPECT_EQ(kept + forgotten, kKeys);
}

}  // namespace
}  // namespace kvdepot::test
