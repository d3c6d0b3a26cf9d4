// Packs, and helpers that return rubbish.

#include "tests/support/helped_store.h"
#include "tests/tiers/faulty_helper.h"

namespace kvdepot::test::stores {
namespace {

// The chunks of one prompt, in some spaces.
class ChainedPrompt {
 public:
  // It shares the first `shared` chunks with every other.
  ChainedPrompt(Tier& tier, size_t chunks, uint64_t bytes, size_t shared = SIZE_MAX,
                uint8_t branch = 0)
      : records_(Numbered(tier, 0, chunks, bytes)) {
    for (size_t i = 0; i < chunks; ++i) {
      if (i >= shared) records_[i].key.back() = branch;
      keys_.push_back(records_[i].key);
    }
  }

  // As a lookup asks for them, and as they are written.
  Records ToRead(size_t first, size_t end) const { return Slice(first, end, keys_.size()); }
  Records ToWrite(size_t first, size_t end) const { return Slice(first, end, 1); }

 private:
  Records Slice(size_t first, size_t end, size_t ancestors) const {
    Records records;
    for (size_t i = first; i < end; ++i) {
      for (const uint8_t rank : {0, 1}) {
        records.push_back(records_[i]);
        records.back().space.back() = rank;
        records.back().ancestors = std::span(keys_).first(i).last(std::min(i, ancestors));
      }
    }
    return records;
  }

  Records records_;
  std::vector<Key> keys_;
};

TEST(TiersPacks, ALongPromptTakesFewRequestsAndSoDoesALongMiss) {
  FaultyHelper helper(/*wants_packs=*/true);
  const auto writer = helper.Open();
  const ChainedPrompt prompt(*writer, 2000, 1000);
  helper.requests = 0;
  EXPECT_EQ(Put(*writer, prompt.ToWrite(0, 1000)), Tally{.written = 2000});
  EXPECT_LT(helper.requests.exchange(0), 2000 / 20);

  const auto reader = helper.Open();
  EXPECT_EQ(Has(*reader, prompt.ToRead(0, 2000)), Hits(2000) + Misses(2000));
  EXPECT_EQ(Get(*reader, prompt.ToRead(0, 1000)), Hits(2000));
  EXPECT_LT(helper.requests, 2000 / 15);
}

TEST(TiersPacks, AnyDaemonFindsAnyStretchOfWhatAnyHasWritten) {
  FaultyHelper helper(/*wants_packs=*/true);
  const std::array daemons = {helper.Open(), tiers::Encrypted(helper.Open(), "key", true),
                              helper.Open()};
  std::mt19937 random(1);
  constexpr size_t kTrunk = 90;
  std::array<size_t, 4> written{};  // Of each branch.
  for (int step = 0; step < 120; ++step) {
    const uint8_t branch = random() % written.size();
    const ChainedPrompt prompt(*daemons[0], 300, 700, kTrunk, branch + 1);
    const size_t known = std::max(written[branch], std::min(std::ranges::max(written), kTrunk));
    const size_t first = random() % (known + 1);
    const size_t end = std::min<size_t>(first + 1 + random() % 100, 300);
    const size_t hits = 2 * (std::clamp(known, first, end) - first);
    const std::string expected = Hits(hits) + Misses(2 * (end - first) - hits);
    EXPECT_EQ(Has(*daemons.at(random() % 3), prompt.ToRead(first, end)), expected) << step;
    EXPECT_EQ(Get(*helper.Open(), prompt.ToRead(first, end)), expected) << step;

    EXPECT_EQ(Put(*daemons.at(random() % 2 * 2), prompt.ToWrite(0, end)).present,
              2 * std::min(known, end));
    written[branch] = std::max(known, end);
  }
}

TEST(TiersPacks, WritersThatRaceLeaveAWholePrompt) {
  FaultyHelper helper(/*wants_packs=*/true);
  for (uint8_t branch = 1; branch <= 10; ++branch) {
    const ChainedPrompt prompt(*helper.Open(), 200, 700, 0, branch);
    std::vector<std::jthread> writers;
    for (const size_t end : {20, 200, 45}) {
      writers.emplace_back(
          [&, end] { EXPECT_EQ(Put(*helper.Open(), prompt.ToWrite(0, end)).failed, 0); });
    }
    writers.clear();
    EXPECT_EQ(Get(*helper.Open(), prompt.ToRead(0, 200)), Hits(400));
  }
}

TEST(TiersFaultyHelper, RubbishCostsMissesAndNothingElse) {
  for (const bool wants_packs : {false, true}) {
    FaultyHelper helper(wants_packs);
    const tiers::Generation generation = GenerationOf(*helper.Open());
    const ChainedPrompt prompt(*helper.Open(), 30, 3000);
    ASSERT_OK(helper.Open()->WriteNote("note", "true", Soon()));
    helper.spoils = true;
    std::string marks;
    uint64_t failures = 0;
    for (int round = 0; round < 100; ++round) {
      auto tier = helper.Open();
      if (round % 2 == 1) tier = tiers::Encrypted(std::move(tier), "key", /*reads_plain=*/false);
      Put(*tier, prompt.ToWrite(0, 30));
      marks += Get(*tier, prompt.ToRead(0, 30));
      const auto generations = tier->GenerationsOf({&kScope, 1}, Soon());
      EXPECT_EQ(generations.value_or(std::vector{generation}).at(0), generation);
      EXPECT_THAT(tier->ReadNote("note", Soon()).value_or(std::vector<std::string>()),
                  testing::Each("true"));
      failures += tier->GetReport().failures;
      EXPECT_EQ(tier->GetReport().mode.find('\x1b'), std::string::npos);
    }
    EXPECT_EQ(std::set(marks.begin(), marks.end()), (std::set{'0', '1'}));
    EXPECT_GT(failures, 0);
  }
}

TEST(TiersFaultyHelper, APurgeThatWasNotStoredFails) {
  FaultyHelper helper(/*wants_packs=*/false);
  const auto tier = helper.Open();
  GenerationOf(*tier);
  helper.loses_writes = true;
  EXPECT_THAT(tier->Purge(Breadth::kEverything, {}, Soon()).ToString(),
              testing::HasSubstr("purge again"));
}

TEST(TiersHelperProbe, NamesAMissingHelperAndABucketThatWouldGrow) {
  EXPECT_THAT(tiers::Probe(tiers::ClusterOptions{.helper = ScratchFolder().path() / "none.sock"}),
              testing::ElementsAre(Finds(Finding::kProblem, "check that it runs")));
  SKIP_WITHOUT_STORE("s3");
  const HelpedStore s3("s3");
  EXPECT_THAT(tiers::Probe(tiers::ClusterOptions{.helper = s3.helper->socket()}),
              testing::ElementsAre(Finds(
                  Finding::kWarning, "lifecycle rule to expire the keys under kvdepot/records/")));

  bench::PrivateStore::Words command = s3.store->HelperCommand();
  command.insert(command.end(), {"--bucket", "misspelt"});
  const auto astray = Must(bench::PrivateHelper::Start(command));
  EXPECT_THAT(tiers::Probe(tiers::ClusterOptions{.helper = astray->socket()}),
              testing::ElementsAre(Finds(Finding::kProblem, "NoSuchBucket")));
  command.insert(command.end(), {"--socket", astray->socket()});
  EXPECT_THAT(bench::RunTool(command).status().ToString(),
              testing::HasSubstr("another helper listens"));
}

}  // namespace
}  // namespace kvdepot::test::stores
