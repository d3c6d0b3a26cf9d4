#include "server/cache/retentions.h"

#include <random>
#include <set>

#include "common/limits.h"
#include "server/replay/replay.h"
#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

std::vector<Key> NumberedKeys(uint64_t first, size_t count) {
  replay::Prompt ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return replay::KeysOf(ids);
}

TEST(TiersRetentions, AKeyIsRetainedWhileAnyLiveRetentionHasIt) {
  using Chunk = std::pair<Key, Key>;
  std::set<Chunk> retained;
  cache::Retentions retentions([&](const Key& name_space, const Key& key, bool is_retained) {
    EXPECT_TRUE(is_retained ? retained.emplace(name_space, key).second
                            : retained.erase({name_space, key}) == 1);
  });
  struct Expected {
    cache::Time end = 0;
    std::set<Chunk> chunks;
  };
  std::map<Key, Expected> model;
  std::mt19937 random(1);
  for (cache::Time now = 1; now < 3000; ++now) {
    const Key id{static_cast<uint8_t>(random() % 12)};
    const Key name_space{static_cast<uint8_t>(id[0] % 3)};
    if (random() % 4 == 0) {
      retentions.Remove(id);
      model.erase(id);
    } else {
      const std::vector<Key> keys = NumberedKeys(random() % 20, random() % 5);
      const cache::Time end = now + 1 + random() % 20;
      retentions.Add({std::to_string(name_space[0] % 2), name_space, id, keys}, end);
      model[id].end = std::max(model[id].end, end);
      for (const Key& key : keys) model[id].chunks.emplace(name_space, key);
    }
    EXPECT_FALSE(retentions.Expire(now));
    std::erase_if(model, [now](const auto& entry) { return entry.second.end <= now; });
    std::set<Chunk> expected;
    for (const auto& [name, each] : model) expected.insert(each.chunks.begin(), each.chunks.end());
    ASSERT_EQ(retained, expected);
    ASSERT_EQ(retentions.size(), model.size());
    const Key key = NumberedKeys(random() % 20, 1)[0];
    ASSERT_EQ(retentions.Covers(name_space, key), expected.contains({name_space, key}));
  }
}

TEST(TiersRetentions, AtEitherLimitTheTenantThatHasMostGivesWay) {
  for (const auto& [count, keys] : {std::pair(limits::kRetentions, size_t{1}),
                                    {limits::kRetainedKeys / limits::kKeys, limits::kKeys}}) {
    cache::Retentions retentions([](const Key&, const Key&, bool) {});
    const std::vector<Key> ids = NumberedKeys(0, count + 1);
    const std::vector<Key> prompt = NumberedKeys(0, keys);
    retentions.Add({"modest", Key{1}, ids[0], std::span(prompt).first(1)}, 1);
    for (size_t i = 1; i <= count; ++i) retentions.Add({"greedy", Key{2}, ids[i], prompt}, 1 + i);
    EXPECT_EQ(retentions.dropped(), 1);
    EXPECT_EQ(retentions.size(), count);
    EXPECT_TRUE(retentions.Covers(Key{1}, prompt[0]));

    // Expiry comes in steps, so that it holds up no lookup.
    EXPECT_TRUE(retentions.Expire(UINT64_MAX));
    while (retentions.Expire(UINT64_MAX)) {
    }
    EXPECT_EQ(retentions.size(), 0);
  }
}

}  // namespace
}  // namespace kvdepot::test
