// The index, the writer and the prefix match, without a daemon.

#include <deque>
#include <random>
#include <set>

#include "server/cache/leased_chunks.h"
#include "server/cache/writer.h"
#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

using cache::Reach;
using cache::Space;
using Spaces = std::vector<Space>;

constexpr size_t kObjectBytes = 256;

Space SpaceOf(size_t id, Reach reach = std::nullopt) {
  return {.id = {static_cast<uint8_t>(id)}, .reach = reach, .object_bytes = kObjectBytes};
}

// Prompts with the same `trunk` share their first `shared` keys.
std::vector<Key> Prompt(size_t trunk, size_t chunks, size_t shared = 0, size_t branch = 0) {
  std::vector<Key> keys(chunks);
  for (size_t i = 0; i < chunks; ++i) {
    keys[i] = {static_cast<uint8_t>(trunk), static_cast<uint8_t>(i),
               static_cast<uint8_t>(i < shared ? 0 : branch)};
  }
  return keys;
}

class Pool {
 public:
  explicit Pool(size_t objects) : memory_(objects * kObjectBytes) {
    allocator_.AddSegment(memory_, 0);
  }

  cache::Cache& cache() { return cache_; }

  cache::Writer NewWriter(std::span<const Space> spaces, std::span<const Key> keys, uint32_t first,
                          bool ends) {
    return {cache_,
            spaces,
            {{keys.begin() + first, keys.end()}, first, first > 0 ? keys[first - 1] : Key{}, ends},
            0};
  }

  cache::StoreTally Store(const Spaces& spaces, std::span<const Key> keys, uint32_t first = 0,
                          bool ends = true, cache::Writer::Predicate has = All) {
    cache::Writer writer = NewWriter(spaces, keys, first, ends);
    while (!writer.done()) writer.Publish(writer.Reserve(3 * kObjectBytes, has));
    return writer.tally();
  }

  cache::Cache::Hit Lookup(const std::vector<Spaces>& ranks, std::span<const Key> keys) {
    return cache_.Lookup(std::vector<std::span<const Space>>(ranks.begin(), ranks.end()), keys);
  }

  // Which of the keys the space has. It counts as a use.
  std::vector<bool> Contents(const Space& space, std::span<const Key> keys) {
    const cache::Pins pins = cache_.Pin(space, keys, [](size_t) { return true; });
    std::vector<bool> has(keys.size());
    for (size_t i = 0; i < has.size(); ++i) has[i] = pins[i] != nullptr;
    return has;
  }

  size_t used_objects() const { return allocator_.used_bytes() / kObjectBytes; }
  cache::Cache::Report report() const { return cache_.GetReport(); }

  static bool All(size_t /*space*/, uint32_t /*chunk*/) { return true; }

 private:
  std::vector<std::byte> memory_;
  memory::Allocator allocator_;
  cache::Cache cache_{allocator_, {}};
};

// Tries every length. Returns the hit, and how many objects it needs.
std::pair<uint32_t, size_t> BruteForceHit(Pool& pool, const std::vector<Spaces>& ranks,
                                          std::span<const Key> keys) {
  for (auto hit = static_cast<uint32_t>(keys.size());; --hit) {
    bool usable = true;
    size_t needed = 0;
    for (const Spaces& rank : ranks) {
      for (const Space& space : rank) {
        const std::vector<bool> has = pool.Contents(space, keys);
        for (uint32_t chunk = 0; chunk < hit; ++chunk) {
          if (space.reach && hit - chunk > *space.reach) continue;
          usable = usable && has[chunk];
          ++needed;
        }
      }
    }
    if (usable) return {hit, needed};
  }
}

std::vector<Spaces> RandomRanks(std::mt19937& random) {
  std::vector<Spaces> ranks(random() % 3 + 1);
  size_t id = 0;
  for (Spaces& rank : ranks) {
    rank.resize(random() % 3 + 1);
    for (Space& space : rank) space = SpaceOf(++id, random() % 3 == 0 ? Reach() : random() % 5 + 1);
    if (random() % 2 == 0) rank[0] = ranks[0][0];  // Replicated.
  }
  return ranks;
}

TEST(LayoutHitLength, EqualsBruteForceOverRandomGroupsWindowsShardsAndEvictions) {
  size_t partial_hits = 0;
  size_t evictions = 0;
  for (uint32_t seed = 0; seed < 150; ++seed) {
    std::mt19937 random(seed);
    const std::vector<Spaces> ranks = RandomRanks(random);
    const auto prompt = [&] { return Prompt(random() % 3, random() % 16 + 1, 5, random() % 2); };
    const auto mostly = [&](size_t, uint32_t) {
      return random() % 12 != 0;
    };  // The rest are null blocks.
    Pool pool(20 + random() % 150);
    for (int step = 0; step < 20; ++step) {
      const std::vector<Key> stored = prompt();
      const auto first = static_cast<uint32_t>(random() % 3 == 0 ? random() % stored.size() : 0);
      for (const Spaces& rank : ranks) pool.Store(rank, stored, first, random() % 2 == 0, mostly);

      const std::vector<Key> keys = prompt();
      const cache::Cache::Hit hit = pool.Lookup(ranks, keys);
      size_t leased = 0;
      for (const cache::Pins& pins : hit.ranks) leased += pins.size();
      ASSERT_EQ(std::pair(hit.chunks, leased), BruteForceHit(pool, ranks, keys))
          << seed << " " << step;
      partial_hits += hit.chunks > 0 && hit.chunks < keys.size() ? 1 : 0;
    }
    ASSERT_EQ(pool.report().pinned_objects, 0);
    ASSERT_EQ(pool.report().objects, pool.used_objects());
    evictions += pool.report().evicted_objects;
  }
  EXPECT_GT(partial_hits, 500);
  EXPECT_GT(evictions, 5000);
}

TEST(LayoutHitLength, AsksAboutEachChunkAtMostOnce) {
  const std::vector<Reach> reaches = {50, 50, 1};
  std::set<std::pair<size_t, uint32_t>> asked;
  EXPECT_EQ(cache::LongestHit(reaches, 1000,
                              [&](size_t group, uint32_t chunk) {
                                EXPECT_TRUE(asked.emplace(group, chunk).second);
                                return chunk < 100 ||
                                       (group == 2 ? chunk % 2 == 0 : chunk % 40 != group);
                              }),
            119);
}

// Failure case 7.
TEST(TiersWriter, AWriterFrozenAfterReservingBlocksNobodyAndItsLateCommitIsRefused) {
  Pool pool(32);
  const Spaces spaces = {SpaceOf(1)};
  const std::vector<Key> keys = Prompt(1, 8);
  {
    cache::Writer frozen = pool.NewWriter(spaces, keys, 0, true);
    frozen.Publish(frozen.Reserve(3 * kObjectBytes, Pool::All));
    std::vector<cache::Writer::Reservation> late = frozen.Reserve(5 * kObjectBytes, Pool::All);
    EXPECT_EQ(pool.Lookup({spaces}, keys).chunks, 3);
    EXPECT_EQ(pool.Store(spaces, keys).stored, 5);

    frozen.Publish(std::move(late));
    EXPECT_EQ(frozen.tally().stored, 3);
    EXPECT_EQ(frozen.tally().present, 5);
  }
  EXPECT_EQ(pool.used_objects(), 8);
}

// Failure case 47.
TEST(TiersWriter, EightRanksWithTheSameBytesCopyOnceAndEvictOnce) {
  Pool pool(16);
  Spaces spaces = {SpaceOf(1)};
  spaces[0].replicated = true;
  const std::vector<Key> old = Prompt(1, 16);
  pool.Store(spaces, old);

  const std::vector<Key> keys = Prompt(2, 1);
  const auto begin = [&](std::deque<cache::Writer>& writers, uint64_t instance) {
    return writers
        .emplace_back(pool.cache(), spaces, cache::Chain{.keys = keys, .instance = instance}, 0)
        .Reserve(kObjectBytes, Pool::All);
  };
  {
    std::deque<cache::Writer> abandoned;
    EXPECT_EQ(begin(abandoned, 7).size(), 1);
    EXPECT_EQ(begin(abandoned, 8).size(), 1) << "another engine never relies on this one";
  }
  std::deque<cache::Writer> ranks;
  std::vector<cache::Writer::Reservation> first = begin(ranks, 7);
  ASSERT_EQ(first.size(), 1);
  for (int rank = 1; rank < 8; ++rank) {
    EXPECT_EQ(begin(ranks, 7).size(), 0);
    EXPECT_EQ(ranks.back().tally().present, 1);
  }
  ranks.front().Publish(std::move(first));
  EXPECT_EQ(pool.Lookup({spaces}, keys).chunks, 1);
  EXPECT_EQ(pool.Lookup({spaces}, old).chunks, 15);
}

TEST(TiersWriter, AChainLongerThanThePoolKeepsItsHead) {
  Pool pool(10);
  const Spaces spaces = {SpaceOf(1), SpaceOf(2)};
  EXPECT_EQ(pool.Store(spaces, Prompt(1, 8)).shed, 6);
  EXPECT_EQ(pool.Store(spaces, Prompt(1, 8), 5).shed, 6);
  EXPECT_EQ(pool.Lookup({spaces}, Prompt(1, 8)).chunks, 5);
}

TEST(TiersEviction, TheLeastRecentlyUsedBranchGoesFirstAndASharedHeadLast) {
  Pool pool(12);
  const Spaces spaces = {SpaceOf(1)};
  for (const size_t branch : {1, 2}) pool.Store(spaces, Prompt(1, 8, 4, branch));
  pool.Lookup({spaces}, Prompt(1, 8, 4, 1));
  pool.Store(spaces, Prompt(2, 6));
  EXPECT_EQ(pool.Lookup({spaces}, Prompt(1, 8, 4, 2)).chunks, 4);
  EXPECT_EQ(pool.Lookup({spaces}, Prompt(1, 8, 4, 1)).chunks, 6);
}

TEST(TiersEviction, WindowChunksFarFromEveryResumePointGoFirst) {
  Pool pool(66);
  const Spaces spaces = {SpaceOf(1), SpaceOf(2, 3)};
  const std::vector<Key> keys = Prompt(1, 30, 10, 1);
  pool.Store(spaces, std::span(keys).first(29), 0, /*ends=*/false);
  pool.Store(spaces, keys, 29, /*ends=*/true);                             // A request ends at 30.
  EXPECT_EQ(pool.Lookup({spaces}, std::span(keys).first(20)).chunks, 20);  // A hit begins at 20.
  pool.Store(spaces, Prompt(1, 11, 10, 2), 0, /*ends=*/false);  // A prompt branches at 10.

  pool.Store({SpaceOf(3)}, Prompt(2, 66 - 31 - 9));
  std::vector<bool> kept(30);
  for (const size_t chunk : {7, 8, 9, 17, 18, 19, 27, 28, 29}) kept[chunk] = true;
  EXPECT_EQ(pool.Contents(spaces[1], keys), kept);
  EXPECT_EQ(pool.Contents(spaces[0], keys), std::vector<bool>(30, true));
}

TEST(TiersEviction, AKeyThatNamesItselfAsItsParentCanStillGo) {
  Pool pool(4);
  const Spaces spaces = {SpaceOf(1)};
  pool.Store(spaces, std::vector<Key>(3, Key{9}), 1);
  EXPECT_EQ(pool.Store(spaces, Prompt(1, 4)).stored, 4);
}

TEST(LayoutLease, GivesALoadExactlyTheObjectsOfItsKeys) {
  const Spaces spaces = {SpaceOf(1), SpaceOf(2, 3)};
  const std::vector<Key> keys = Prompt(1, 10);
  Pool pool(40);
  pool.Store(spaces, std::span(keys).first(8));
  const cache::Cache::Hit hit = pool.Lookup({spaces}, keys);
  for (size_t first = 0; first < keys.size(); ++first) {
    for (const Space& space : spaces) {
      const cache::LeasedChunks leased(hit.ranks[0], space, std::span(keys).subspan(first));
      for (size_t chunk = first; chunk < keys.size(); ++chunk) {
        const cache::Object* const object = leased.Find(chunk - first);
        ASSERT_EQ(object != nullptr, chunk < 8 && chunk >= (space.reach ? 5 : 0));
        if (object == nullptr) continue;
        EXPECT_EQ(object->key(), keys[chunk]);
        EXPECT_EQ(object->shelf().space.id, space.id);
      }
    }
  }
  const std::vector<Key> branch = Prompt(1, 10, 4, 1);
  EXPECT_EQ(cache::LeasedChunks(hit.ranks[0], spaces[0], branch).Find(4), nullptr);
}

// A full pool on two NUMA nodes, with a GPU on each.
class TiersNuma : public testing::Test {
 protected:
  static constexpr size_t kObjectsOnNode = 400;

  TiersNuma() {
    for (const int node : {0, 1}) allocator_.AddSegment(memory_.at(node), node, node);
  }

  // Returns how many of the new prompt's 10 objects are on the node.
  size_t StoreFrom(int node) {
    const Spaces spaces = {SpaceOf(node)};
    std::vector<Key> keys(10);
    for (Key& key : keys) std::memcpy(key.data(), &++last_key_, sizeof last_key_);
    cache::Writer writer(cache_, spaces, {.keys = keys}, node);
    std::vector<cache::Writer::Reservation> batch = writer.Reserve(kMiB, Pool::All);
    const size_t near = std::ranges::count_if(batch, [&](const cache::Writer::Reservation& room) {
      return room.bytes.contiguous_start() - memory_.at(node).data() < std::ssize(memory_[0]) &&
             room.bytes.contiguous_start() >= memory_.at(node).data();
    });
    writer.Publish(std::move(batch));
    return near;
  }

  uint64_t last_key_ = 0;
  std::array<std::vector<std::byte>, 2> memory_ = {
      std::vector<std::byte>(kObjectsOnNode * kObjectBytes),
      std::vector<std::byte>(kObjectsOnNode* kObjectBytes)};
  memory::Allocator allocator_;
  cache::Cache cache_{allocator_, {.clock = [this] { return 1000 * last_key_; }}};
};

TEST_F(TiersNuma, EachGpuStoresToItsOwnNodeWhenThePoolIsFull) {
  std::mt19937 random(1);
  size_t near = 0;
  for (int prompt = 0; prompt < 1000; ++prompt) near += StoreFrom(static_cast<int>(random() % 2));
  EXPECT_GT(near, 9000);  // Chance would give 5,000.
}

TEST_F(TiersNuma, AnIdleNodesMemoryServesTheOthers) {
  for (int prompt = 0; prompt < 40; ++prompt) StoreFrom(1);
  for (int prompt = 0; prompt < 120; ++prompt) StoreFrom(0);
  EXPECT_EQ(cache_.UsageByNamespace()[{}].objects, 2 * kObjectsOnNode);
  std::vector<Key> keys(1);
  keys[0][0] = 1;
  EXPECT_FALSE(cache_.Contents(SpaceOf(1), keys)[0]);
}

}  // namespace
}  // namespace kvdepot::test
