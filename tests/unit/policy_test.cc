// The adaptive policy, driven as engines drive it.

#include "server/cache/policy/adaptive_policy.h"
#include "server/cache/writer.h"
#include "tests/support/checks.h"
#include "tests/support/workloads.h"

namespace kvdepot::test {
namespace {

using replay::Trace;

constexpr size_t kPoolChunks = 1600;
constexpr size_t kChunkBytes = 256;

struct Habits {
  size_t ranks = 1;
  size_t lookups = 1;  // For each request.
  size_t chunks_per_store = 1000;
  bool fetches = false;  // Before each lookup, a fetch begins and finds nothing.
};

// An engine with a cache of its own.
class PretendEngine {
 public:
  explicit PretendEngine(const Habits& habits = {}, size_t pool_chunks = kPoolChunks,
                         size_t max_objects = SIZE_MAX)
      : habits_(habits),
        memory_(pool_chunks * habits.ranks * kChunkBytes),
        cache_(allocator_, {.max_objects = max_objects, .clock = [this] { return now_; }}) {
    allocator_.AddSegment(memory_, 0);
    for (uint32_t rank = 0; rank < habits.ranks; ++rank) {
      spaces_.push_back(
          {.id = {static_cast<uint8_t>(rank)}, .object_bytes = kChunkBytes, .shard = rank});
    }
  }

  // Both return the hit rate.
  double Serve(const Trace& trace) { return Run(trace, habits_.lookups, true); }
  double LookUp(const Trace& trace) { return Run(trace, 1, false); }
  void Store(const Trace& trace) { Run(trace, 0, true); }

  // From now on it serves this tenant, whose spaces are others.
  void Become(uint8_t tenant) {
    for (cache::Space& space : spaces_) {
      space.id[1] = tenant;
      space.name_space = {tenant};
      space.tenant = std::to_string(tenant);
    }
  }

  cache::Cache& cache() { return cache_; }

 private:
  double Run(const Trace& trace, size_t lookups, bool stores) {
    std::vector<std::span<const cache::Space>> ranks;
    ranks.reserve(spaces_.size());
    for (const cache::Space& space : spaces_) ranks.emplace_back(&space, 1);
    double hits = 0;
    for (const auto& [seconds, prompt] : trace) {
      now_ += 1'000'000'000;
      const std::vector<Key> keys = replay::KeysOf(prompt);
      if (habits_.fetches) {
        cache::Writer(cache_, spaces_, {.keys = keys, .is_fetched = true}, 0)
            .Reserve(memory_.size(), [](size_t, uint32_t) { return false; });
      }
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
    return hits / replay::CountBlocks(trace);
  }

  const Habits habits_;
  std::vector<std::byte> memory_;
  cache::Time now_ = 0;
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
  EXPECT_GT(plain, 1.5 * replay::HitRate(trace, kPoolChunks, kLru));
  EXPECT_NEAR(PretendEngine({.chunks_per_store = 2}).Serve(trace), plain, 0.01);
  EXPECT_NEAR(PretendEngine({.ranks = 4, .chunks_per_store = 4}).Serve(trace), plain, 0.01);
  EXPECT_NEAR(PretendEngine({.lookups = 3}).Serve(trace), plain, 0.001);
}

TEST(TiersPolicy, ItWorksAlikeWhenTheIndexFillsBeforeThePool) {
  const Trace trace = QuestionAndFollowUp();
  EXPECT_NEAR(PretendEngine({}, 100 * kPoolChunks, kPoolChunks).Serve(trace),
              PretendEngine().Serve(trace), 0.01);
}

TEST(TiersPolicy, ItWorksAlikeWithinAQuota) {
  const Trace trace = QuestionAndFollowUp();
  PretendEngine engine({}, 20 * kPoolChunks);
  engine.cache().SetQuota("", kPoolChunks * kChunkBytes);
  EXPECT_NEAR(engine.Serve(trace), PretendEngine().Serve(trace), 0.01);
}

TEST(TiersPolicy, AnotherTenantsTrafficTeachesItNothing) {
  const Trace chats = QuestionAndFollowUp();
  Workloads make(2);
  PretendEngine engine({}, 2 * kPoolChunks);
  for (const char* tenant : {"1", "2"}) engine.cache().SetQuota(tenant, kPoolChunks * kChunkBytes);
  engine.Become(2);
  engine.Serve(make.Documents({.requests = 20'000, .documents = 300, .skew = 1, .tail_blocks = 8}));
  engine.Become(1);
  EXPECT_NEAR(engine.Serve(chats), PretendEngine().Serve(chats), 0.001);
}

TEST(TiersPolicy, TenantsBeyondItsLimitAreServedInTheOrderOfLru) {
  Workloads make(1);
  PretendEngine engine;
  const Trace prompts = make.Scan(2, 16);
  for (int round = 0; round < 20; ++round) {
    for (uint8_t tenant = 0; tenant < 2 * cache::AdaptivePolicy::kMostScopes; ++tenant) {
      engine.Become(tenant);
      const Trace fresh = make.Scan(1, 4);
      engine.Serve(fresh);
      ASSERT_EQ(engine.Serve(fresh), 1);
      ASSERT_EQ(engine.Serve(prompts), round > 0 ? 1 : 0);
    }
  }
}

// Failure case 56.
TEST(TiersPolicy, APromptThatIsLongerThanThePoolKeepsItsHead) {
  for (const size_t step : {1, 64, 100, 511}) {
    for (const size_t ranks : {1, 2}) {
      Workloads make(1);
      PretendEngine engine({.ranks = ranks, .chunks_per_store = step}, 512);
      engine.Serve(make.Scan(10, 20));
      const Trace prompt = make.Scan(1, 2048);
      engine.Serve(prompt);
      EXPECT_GE(engine.LookUp(prompt) * 2048, ranks == 1 ? 512 : 512 - step)
          << step << " " << ranks;
    }
  }
}

// Failure case 57.
TEST(TiersPolicy, NewDocumentsInAFullPoolHitAsUnderLru) {
  for (const size_t hot_documents : {6, 15, 21, 29}) {
    for (const size_t one_off_chunks : {4, 16, 53}) {
      for (const size_t new_documents : {6, 12, 14}) {
        constexpr size_t kDocument = kPoolChunks / 30;
        Workloads make(1);
        PretendEngine engine({.chunks_per_store = 8});
        const Trace hot = make.Scan(hot_documents, kDocument);
        for (int round = 0; round < 5; ++round) engine.Serve(hot);
        engine.Serve(make.Scan(kPoolChunks * 3 / 4 / one_off_chunks, one_off_chunks));
        const Trace fresh = make.Scan(new_documents, kDocument);
        engine.Serve(fresh);
        EXPECT_EQ(engine.Serve(fresh), 1)
            << hot_documents << " " << one_off_chunks << " " << new_documents;
      }
    }
  }
}

// Failure case 19.
TEST(TiersPolicy, AHotSetOfUpToHalfThePoolSurvivesAScan) {
  for (const size_t hot_prompts : {5, 25, 50}) {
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

TEST(TiersPolicy, BatchesThatAreReadOnceHitAsUnderLruOnceItHasSeenOne) {
  Workloads make(1);
  PretendEngine engine;
  double hit_rates = 0;
  for (int round = 0; round < 105; ++round) {
    const Trace batch = make.Scan(70, kPoolChunks / 100);
    engine.Serve(batch);
    const double hit_rate = engine.Serve(batch);
    if (round >= 5) hit_rates += hit_rate;
  }
  EXPECT_GT(hit_rates, 99);
}

TEST(TiersPolicy, ItKnowsANextTurnFromABranchAndFromAnotherTenantsPrompt) {
  const auto policy = cache::Policy::Create(kAdaptive);
  cache::Time now = 0;
  const auto turn_of = [](cache::Kind kind) {
    return ValueOf(cache::Trait::kTurn, (kind - 1) % cache::kCombinations);
  };
  const auto last_turn = [&](uint64_t scope, const replay::Prompt& prompt, uint64_t session = 0) {
    const std::vector<Key> keys = replay::KeysOf(prompt);
    policy->OnLookup(scope, keys, {.session = session}, ++now);
    return turn_of(policy->OnStore(scope, nullptr, keys, ++now).back());
  };
  EXPECT_EQ(last_turn(1, {1, 2}), 0);
  EXPECT_EQ(last_turn(1, {1, 2, 3}), 1);
  EXPECT_EQ(last_turn(1, {1, 2, 3, 4}), 2);
  EXPECT_EQ(last_turn(1, {1, 5}), 0);
  EXPECT_EQ(last_turn(2, {1, 2, 3, 4, 6}), 0);
  EXPECT_EQ(last_turn(2, {9, 9, 9, 9}), 0);
  EXPECT_EQ(last_turn(2, {9, 9, 9, 9, 9}), 1);

  // What the engine generates belongs to the turn.
  const std::vector<Key> keys = replay::KeysOf({4, 7});
  EXPECT_EQ(turn_of(policy->OnStore(1, &keys[0], std::span(keys).last(1), ++now)[0]), 2);

  // A session goes on though its prompt's end is rewritten, or the engine holds all that was seen.
  EXPECT_EQ(last_turn(1, {20, 21}, 7), 0);
  EXPECT_EQ(last_turn(1, {20, 22, 23}, 7), 1);
  EXPECT_EQ(last_turn(1, {24, 25}, 7), 2);
  EXPECT_EQ(last_turn(1, {20, 26}, 8), 0);
  EXPECT_EQ(last_turn(2, {20, 27}, 7), 0);
}

TEST(TiersPolicy, AFetchFromALowerTierIsNoUseOfItsOwn) {
  const Trace trace = QuestionAndFollowUp();
  PretendEngine engine({.fetches = true});
  EXPECT_NEAR(engine.Serve(trace), PretendEngine().Serve(trace), 0.01);
}

TEST(TiersPolicy, TheHistoryIsBoundedAndGrowsWithWhatIsHeld) {
  constexpr size_t kLeast = cache::History::kLeastMarks;
  for (const size_t held : {size_t{100}, 2 * kLeast}) {
    const auto history = std::make_unique<cache::History>();
    for (uint64_t id = 1; id <= 3 * kLeast; id += 4) {
      history->OnRequest(replay::KeysOf({id, id + 1, id + 2, id + 3}), {.held = held}, 1000 * id);
    }
    EXPECT_EQ(history->marks(), std::max(kLeast, held) + 4);
    EXPECT_FALSE(history->HasMark(replay::KeysOf({1})[0]));
    EXPECT_EQ(history->HasMark(replay::KeysOf({3 * kLeast / 2})[0]), held > kLeast);
  }
}

}  // namespace
}  // namespace kvdepot::test
