// Lookups for some of an engine's ranks, and how daemons on several machines agree on a length.

#include <random>
#include <set>

#include "client/harness/attach.h"
#include "tests/support/hybrid_worker.h"
#include "tests/support/lower_tier_test.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;
using Lengths = std::vector<uint32_t>;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr uint32_t kPromptChunks = 12;
constexpr ModelShape kTiny{.layers = 1, .heads = 1, .head_size = 8};

// Which chunks each group of one rank has.
using RankContents = std::vector<std::vector<bool>>;

bool CanResume(const std::vector<GroupShape>& groups, const RankContents& contents,
               uint32_t length) {
  for (size_t group = 0; group < groups.size(); ++group) {
    const uint32_t needed_tokens =
        groups[group].recurrent ? 1 : groups[group].window.value_or(1000);
    for (uint32_t token = 0; token < 16 * length; ++token) {
      if (token + needed_tokens >= 16 * length && !contents[group][token / 16]) return false;
    }
  }
  return true;
}

class LayoutLocalLookups : public LowerTierTest {
 protected:
  std::unique_ptr<HybridWorker> NewRank(uint32_t rank, uint32_t ranks, const std::string& socket) {
    return std::make_unique<HybridWorker>(backend(), groups_, 32, socket,
                                          [=](ClientOptions& options) {
                                            options.name_space.ranks = ranks;
                                            options.instance = "engine";
                                            options.rank = rank;
                                          });
  }
  std::unique_ptr<Client> NewScheduler(uint32_t ranks) {
    return Must(harness::Attach(
        {.name_space = {"hybrid", "1", ranks}, .instance = "engine", .chunk_tokens = 16},
        socket()));
  }
  static Hit Ask(Client& client, std::span<const Key> keys, LookupRanks ranks) {
    return client.Lookup(keys, {.ranks = ranks}).get();
  }

  RankContents StoreSome(HybridWorker& rank, std::span<const Key> keys, std::mt19937& random) {
    HybridWorker::Tables tables = rank.Consecutive(1, keys.size());
    RankContents contents(groups_.size());
    for (size_t group = 0; group < groups_.size(); ++group) {
      for (int64_t& block : tables[group]) {
        contents[group].push_back(random() % (group == 0 ? 60 : 14) != 0);
        if (!contents[group].back()) block = -1;
      }
    }
    Must(rank.Store(keys, 0, tables, /*ends_request=*/true).status);
    return contents;
  }
  void ExpectExactLoad(HybridWorker& rank, std::span<const Key> keys, uint64_t lease) {
    HybridWorker::Tables tables = rank.Consecutive(14, keys.size());
    EXPECT_OK(rank.Load(keys, tables, lease).status);
    for (const auto& [group, reach] : {std::pair<size_t, size_t>(1, 3), {2, 1}}) {
      std::fill_n(tables[group].begin(), keys.size() - std::min(reach, keys.size()), -1);
    }
    EXPECT_OK(rank.Verify(keys, tables));
  }

  const std::vector<GroupShape> groups_ = {
      {.shape = kTiny}, {.shape = kTiny, .window = 40}, {.shape = kTiny, .recurrent = true}};
  const std::vector<Key> keys_ = PromptKeys(1, kPromptChunks);
};
ON_BOTH_BACK_ENDS(LayoutLocalLookups);

TEST_P(LayoutLocalLookups, TwoDaemonsAgreeOnTheLengthThatBruteForceFinds) {
  StartDaemon();
  const Peer peer("");
  const auto scheduler = NewScheduler(4);
  const std::array ranks = {NewRank(0, 4, socket()), NewRank(1, 4, socket()),
                            NewRank(2, 4, peer.daemon->socket()),
                            NewRank(3, 4, peer.daemon->socket())};
  std::mt19937 random(1);
  int below_the_minimum = 0;
  for (uint64_t prompt = 0; prompt < 150; ++prompt) {
    SCOPED_TRACE(prompt);
    const std::vector<Key> keys = PromptKeys(prompt, kPromptChunks);
    std::vector<RankContents> contents;
    contents.reserve(ranks.size());
    for (const auto& rank : ranks) contents.push_back(StoreSome(*rank, keys, random));
    const auto brute_force = [&](size_t first_rank, size_t count) {
      Lengths lengths;
      for (uint32_t length = 1; length <= kPromptChunks; ++length) {
        const auto resumes = [&](const RankContents& its) {
          return CanResume(groups_, its, length);
        };
        if (std::ranges::all_of(std::span(contents).subspan(first_rank, count), resumes)) {
          lengths.push_back(length);
        }
      }
      return lengths;
    };

    const std::array hits = {Ask(*scheduler, keys, LookupRanks::kLocal),
                             Ask(ranks[2]->client(), keys, LookupRanks::kOwn),
                             Ask(ranks[3]->client(), keys, LookupRanks::kOwn)};
    ASSERT_THAT(hits[0].remote_ranks, ElementsAre(2, 3));
    ASSERT_EQ(hits[0].lengths, brute_force(0, 2));
    ASSERT_EQ(hits[1].lengths, brute_force(2, 1));
    ASSERT_EQ(hits[2].lengths, brute_force(3, 1));

    const Lengths common = brute_force(0, 4);
    const uint32_t agreed = common.empty() ? 0 : common.back();
    if (agreed < std::ranges::min(hits, {}, &Hit::chunks).chunks) ++below_the_minimum;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      ExpectExactLoad(*ranks.at(rank), std::span(keys).first(agreed),
                      hits.at(std::max<size_t>(rank, 1) - 1).lease);
    }
  }
  EXPECT_GT(below_the_minimum, 20);
  EXPECT_TRUE(Eventually([&] { return Holdings().leases() == 0; }));
}

TEST_P(LayoutLocalLookups, ARankThatHasLeftIsAbsentAndNotRemote) {
  StartDaemon();
  const auto scheduler = NewScheduler(3);
  EXPECT_THAT(Ask(*scheduler, keys_, LookupRanks::kLocal).remote_ranks, ElementsAre(0, 1, 2));
  EXPECT_THAT(Ask(*scheduler, keys_, LookupRanks::kOwn).status,
              FailsWith(kInvalidArgument, "a scheduler has no KV"));
  EXPECT_THAT(Ask(*scheduler, keys_, static_cast<LookupRanks>(3)).status,
              FailsWith(kInvalidArgument, "ranks is 3"));

  std::array ranks = {NewRank(0, 3, socket()), NewRank(1, 3, socket()), NewRank(2, 3, socket())};
  for (const auto& rank : ranks) rank->Store(keys_);
  const Hit hit = Ask(*scheduler, keys_, LookupRanks::kLocal);
  EXPECT_EQ(hit.chunks, kPromptChunks);
  EXPECT_THAT(hit.remote_ranks, IsEmpty());
  scheduler->Release(hit.lease);

  ranks[1].reset();
  EXPECT_THAT(Ask(*scheduler, keys_, LookupRanks::kLocal).status,
              FailsWith(kUnavailable, "rank 1"));
}

TEST_P(LayoutLocalLookups, TheRanksOwnLookupsOfOneRequestCountOnce) {
  StartDaemon();
  const std::array ranks = {NewRank(0, 4, socket()), NewRank(1, 4, socket())};
  for (const auto& rank : ranks) rank->Store(std::span(keys_).first(5));
  for (const int rank : {1, 0, 0, 1, 1, 1, 0}) {  // Four requests, of which rank 0 skips one.
    const Hit hit = Ask(ranks.at(rank)->client(), keys_, LookupRanks::kOwn);
    EXPECT_THAT(hit.lengths, ElementsAre(1, 2, 3, 4, 5));
    EXPECT_THAT(
        ranks.at(1 - rank)->Load(keys_, ranks[0]->Consecutive(1, kPromptChunks), hit.lease).status,
        FailsWith(kNotFound, "lease"));
    ExpectExactLoad(*ranks.at(rank), std::span(keys_).first(5), hit.lease);
  }
  EXPECT_EQ(Status().counters().lookup_tokens(), 4 * kPromptChunks * 16);
  EXPECT_EQ(Status().counters().hit_tokens(), 4 * 5 * 16);
}

TEST_P(LayoutLocalLookups, TheyFetchFromALowerTier) {
  StartWithTier();
  for (const uint32_t rank : {0, 1}) NewRank(rank, 4, socket())->Store(keys_);
  for (const LookupRanks asked : {LookupRanks::kLocal, LookupRanks::kOwn}) {
    Restart();
    const std::array ranks = {NewRank(0, 4, socket()), NewRank(1, 4, socket())};
    const Hit hit = Ask(ranks[1]->client(), keys_, asked);
    EXPECT_EQ(hit.disk_chunks, kPromptChunks);
    ExpectExactLoad(*ranks[1], keys_, hit.lease);
  }
}

}  // namespace
}  // namespace kvdepot::test
