// Engines of several ranks, and their schedulers.

#include <csignal>

#include "client/harness/attach.h"
#include "tests/support/child_worker.h"
#include "tests/support/hybrid_worker.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;

Worker::Edit Rank(uint32_t rank, uint32_t ranks, const std::string& instance = "engine") {
  return [=](ClientOptions& options) {
    options.name_space.ranks = ranks;
    options.instance = instance;
    options.rank = rank;
  };
}

class LayoutShards : public DaemonTest {
 protected:
  std::unique_ptr<HybridWorker> NewRank(const Worker::Edit& edit,
                                        std::vector<GroupShape> groups = {{}}, size_t blocks = 32) {
    return std::make_unique<HybridWorker>(backend(), std::move(groups), blocks, socket(), edit);
  }

  static ClientOptions SchedulerOptions(uint32_t ranks) {
    return {.name_space = {"hybrid", "1", ranks}, .instance = "engine", .chunk_tokens = 16};
  }
  std::unique_ptr<Client> NewScheduler(uint32_t ranks) {
    return Must(harness::Attach(SchedulerOptions(ranks), socket()));
  }

  void ExpectExactLoad(HybridWorker& rank, const Hit& hit) {
    const std::span<const Key> keys = std::span(keys_).first(hit.chunks);
    const HybridWorker::Tables tables = rank.Consecutive(12, hit.chunks);
    EXPECT_OK(rank.Load(keys, tables, hit.lease).status);
    EXPECT_OK(rank.Verify(keys, tables));
  }

  const std::vector<Key> keys_ = PromptKeys(1, 10);
};
ON_BOTH_BACK_ENDS(LayoutShards);

// Failure case 22.
TEST_P(LayoutShards, RanksShareOneHitThatNeedsEveryShard) {
  StartDaemon();
  const auto scheduler = NewScheduler(3);
  std::array ranks = {NewRank(Rank(0, 3)), NewRank(Rank(1, 3)), std::unique_ptr<HybridWorker>()};
  ranks[0]->Store(keys_);
  ranks[1]->Store(keys_);
  EXPECT_THAT(scheduler->Lookup(keys_).get().status, FailsWith(kUnavailable, "rank 2"));

  ranks[2] = NewRank(Rank(2, 3));
  EXPECT_EQ(scheduler->Lookup(keys_).get().chunks, 0);
  ranks[2]->Store(std::span(keys_).first(6));
  for (const auto& rank : ranks) EXPECT_EQ(rank->HitChunks(keys_), 6);
  ASSERT_TRUE(Eventually([&] { return Holdings().leases() == 0; }));

  const Hit hit = scheduler->Lookup(keys_).get();
  ASSERT_EQ(hit.chunks, 6);
  EXPECT_EQ(Holdings().in_use_objects(), 18);
  ExpectExactLoad(*ranks[0], hit);
  EXPECT_EQ(Holdings().in_use_objects(), 12);
  EXPECT_THAT(ranks[0]->Load(keys_, ranks[0]->Consecutive(1, 10), hit.lease).status,
              FailsWith(kNotFound, "lease"));

  ranks[1].reset();  // Its share goes with it, and the last rank's stays.
  EXPECT_EQ(Holdings().in_use_objects(), 6);
  EXPECT_EQ(scheduler->Lookup(keys_).get().chunks, 0);
  ExpectExactLoad(*ranks[2], hit);
  EXPECT_EQ(Holdings().leases(), 0);

  ranks[1] = NewRank(Rank(1, 3));
  ExpectExactLoad(*ranks[1], scheduler->Lookup(keys_).get());
}

// Failure case 22.
TEST_P(LayoutShards, AKilledRankMakesLookupsMissAndGivesUpItsShare) {
  StartDaemon("64MiB");
  Worker first = NewWorker(kLargeModel, 8, [](ClientOptions& options) { JoinPair(options, 0); });
  const auto second = StartChildWorker(backend(), socket(), "rank");
  const std::vector<Key> keys = PromptKeys(0, 8);
  first.Store(keys);
  const Hit hit = first.client().Lookup(keys).get();
  ASSERT_EQ(hit.chunks, 8);

  second->Signal(SIGKILL);
  EXPECT_TRUE(Eventually([&] { return Holdings().in_use_objects() == 8; }));
  EXPECT_THAT(first.client().Lookup(keys).get().status, FailsWith(kUnavailable, "rank 1"));
  const Ids blocks = Shuffled(8, 8, 1);
  EXPECT_OK(first.client()
                .Load({.keys = keys, .addresses = {Blocks{blocks}}, .lease = hit.lease})
                .Wait()
                .status);
  EXPECT_OK(first.Verify(keys, blocks));
}

// Failure case 23.
TEST_P(LayoutShards, UnevenPipelineStagesStayExactAndAnIdPastTheEndIsRefused) {
  StartDaemon();
  const std::array stages = {
      NewRank(Rank(0, 2), {{.shape = {.layers = 5, .heads = 2}}}, 40),
      NewRank(Rank(1, 2),
              {{.shape = {.layers = 2, .heads = 2}}, {.shape = {.layers = 1, .heads = 1}}}, 24)};
  for (const auto& stage : stages) stage->Store(keys_);
  const Hit hit = stages[0]->client().Lookup(keys_).get();
  ASSERT_EQ(hit.chunks, 10);

  HybridWorker::Tables tables = stages[1]->Consecutive(1, 10);
  tables[1][9] = 24;
  EXPECT_THAT(stages[1]->Load(keys_, tables, hit.lease).status,
              FailsWith(kOutOfRange, "transfer.addresses[1]: blocks[9] is 24"));
  EXPECT_OK(stages[1]->Verify({}, {{}, {}}));
  for (const auto& stage : stages) ExpectExactLoad(*stage, hit);
}

// Failure case 24.
TEST_P(LayoutShards, EightRanksStoreReplicatedPagesOnceAndAllLoadThem) {
  StartDaemon();
  const GroupShape latent{.shape = {.layers = 2, .heads = 1, .head_size = 288}, .replica_of = 0};
  std::vector<std::unique_ptr<HybridWorker>> ranks(8);
  std::vector<std::future<Outcome>> stores(8);
  for (uint32_t i = 0; i < 8; ++i) ranks[i] = NewRank(Rank(i, 8), {latent, {}});
  for (uint32_t i = 0; i < 8; ++i)
    stores[i] = InBackground([&, i] { return ranks[i]->Store(keys_); });
  for (auto& store : stores) EXPECT_OK(store.get().status);
  EXPECT_EQ(Status().host_pool().used_bytes(),
            10 * (latent.shape.block_bytes() + 8 * kSmallModel.block_bytes()));

  const auto scheduler = NewScheduler(8);
  const Hit hit = scheduler->Lookup(keys_).get();
  ASSERT_EQ(hit.chunks, 10);
  for (const auto& rank : ranks) ExpectExactLoad(*rank, hit);
}

// Failure case 5.
TEST_P(LayoutShards, AnotherEngineHitsOnlyAtTheSameParallelSize) {
  StartDaemon();
  for (uint32_t rank = 0; rank < 2; ++rank) NewRank(Rank(rank, 2))->Store(keys_);
  EXPECT_EQ(NewRank(Rank(0, 1))->HitChunks(keys_), 0);
  const std::array ranks = {NewRank(Rank(0, 2, "second")), NewRank(Rank(1, 2, "second"))};
  const Hit hit = ranks[1]->client().Lookup(keys_).get();
  ASSERT_EQ(hit.chunks, 10);
  for (const auto& rank : ranks) ExpectExactLoad(*rank, hit);
}

TEST_P(LayoutShards, ARankGivesUpOnlyItsOwnShare) {
  StartDaemon();
  const auto first = NewRank(Rank(0, 2));
  first->Store(keys_);
  Worker second(backend(), kSmallModel, 16);
  ClientOptions options = second.kv().Options();
  options.name_space = SchedulerOptions(2).name_space;
  Rank(1, 2)(options);
  RawClient raw(socket(), options);
  Must(raw.Attach());
  Must(raw.Store(raw.TransferOf(keys_, Range(0, 10))));

  const Hit hit = first->client().Lookup(keys_).get();
  ASSERT_EQ(hit.chunks, 10);
  EXPECT_OK(raw.Release(hit.lease, /*this_rank_only=*/true));
  EXPECT_THAT(raw.Release(hit.lease, /*this_rank_only=*/true), FailsWith(kNotFound, "lease"));
  EXPECT_EQ(Holdings().in_use_objects(), 10);
  ExpectExactLoad(*first, hit);
}

TEST_P(LayoutShards, MembersOfAnInstanceMustAgree) {
  StartDaemon();
  const auto first = NewRank(Rank(0, 2));
  RawClient raw(socket(), SchedulerOptions(2));
  EXPECT_THAT(raw.Attach([](auto& request, auto&) { request.set_chunk_tokens(32); }),
              FailsWith(kFailedPrecondition, "chunk_tokens is 32"));
  EXPECT_THAT(
      raw.Attach([](auto& request, auto&) { request.mutable_namespace_()->set_revision("2"); }),
      FailsWith(kFailedPrecondition, "namespace differs"));
  Must(raw.Attach());
  EXPECT_THAT(raw.Load(raw.TransferOf(keys_, Range(1, 10))),
              FailsWith(kFailedPrecondition, "has no layout"));

  Worker twin(backend(), kSmallModel, 8);
  ClientOptions options = twin.kv().Options();
  options.name_space = SchedulerOptions(2).name_space;
  options.instance = "engine";
  EXPECT_THAT(RawClient(socket(), options).Attach(), FailsWith(kAlreadyExists, "rank 0"));
}

}  // namespace
}  // namespace kvdepot::test
