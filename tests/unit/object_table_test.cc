#include "server/cache/object_table.h"

#include <map>
#include <random>
#include <set>

#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

struct Numbered {
  const Key& key() const { return own_key; }

  Key own_key;
  uint64_t number;
};
using Table = cache::ObjectTable<Numbered>;

Key KeyNumbered(uint64_t number) { return std::bit_cast<Key>(std::array<uint64_t, 2>{number}); }

// Failure case 51.
TEST(TiersObjectTable, ACursorGivesEachLastingObjectOnceInSmallStepsWhileTheTableGrows) {
  constexpr uint64_t kLasting = 20'000;
  Table table;
  std::set<uint64_t> passing;
  std::mt19937 random(1);
  const auto insert = [&](uint64_t number) {
    table.Insert(std::make_unique<Numbered>(KeyNumbered(number), number));
  };
  for (uint64_t number = 0; number < kLasting; ++number) insert(number);

  std::map<uint64_t, int> visits;
  for (Table::Cursor cursor = 0; cursor < Table::kEnd;) {
    const std::vector<Numbered*> step = table.Next(cursor);
    EXPECT_LT(step.size(), 256);
    for (const Numbered* object : step) ASSERT_EQ(++visits[object->number], 1);
    for (int change = 0; change < 400; ++change) {
      const uint64_t number = kLasting + random() % 200'000;
      const Numbered* const found = table.Find(KeyNumbered(number));
      ASSERT_EQ(found != nullptr, passing.erase(number) == 1);
      if (found != nullptr) {
        table.Extract(*found);
      } else {
        insert(number);
        passing.insert(number);
      }
    }
  }
  EXPECT_EQ(std::distance(visits.begin(), visits.lower_bound(kLasting)), kLasting);
  EXPECT_EQ(table.size(), kLasting + passing.size());
  EXPECT_GT(passing.size(), 2 * kLasting);
}

}  // namespace
}  // namespace kvdepot::test
