// The main job, through the client library.

#include "tests/support/daemon_test.h"

namespace kvdepot::test {
namespace {

class ClientRoundTrip : public DaemonTest {};
ON_EVERY_PATH(ClientRoundTrip);

TEST_P(ClientRoundTrip, AnotherWorkerLoadsWhatOneStoredBeforeLeaving) {
  StartDaemon();
  const std::vector<Key> keys = PromptKeys(1, 50);
  const Outcome stored = NewWorker().Store(std::span(keys).first(40));
  EXPECT_EQ(stored.stored_objects, 40);
  EXPECT_EQ(stored.bytes, 40 * kSmallModel.block_bytes());

  Worker reader = NewWorker(kSmallModel, 100);  // A pool of another size is the same layout.
  EXPECT_EQ(reader.Restore(keys), 40);
  EXPECT_EQ(reader.Restore(PromptKeys(2, 50)), 0);

  const v1::Counters counters = Status().counters();
  EXPECT_EQ(counters.lookup_tokens(), 100 * 16);
  EXPECT_EQ(counters.hit_tokens(), 40 * 16);
  EXPECT_EQ(counters.loaded_bytes(), stored.bytes);
}

TEST_P(ClientRoundTrip, AStoreCopiesOnlyWhatIsNew) {
  StartDaemon();
  Worker worker = NewWorker();
  worker.Store(PromptKeys(1, 10));
  const Outcome again = worker.Store(PromptKeys(1, 25));
  EXPECT_EQ(again.present_objects, 10);
  EXPECT_EQ(again.stored_objects, 15);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 25)), 25);
}

TEST_P(ClientRoundTrip, ManyPiecesArriveWhole) {
  StartDaemon("256MiB");
  Worker worker = NewWorker(kLargeModel, 256);
  EXPECT_EQ(worker.Store(PromptKeys(1, 200)).stored_objects, 200);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 200)), 200);
}

TEST_P(ClientRoundTrip, AChunkMayBeLargerThanTheStaging) {
  StartDaemon("64MiB", "gpu_pool.staging_size: 8MiB");
  Worker worker = NewWorker(kLargeModel, 32, [](auto& options) { options.chunk_tokens = 80; });
  const std::vector<Key> keys = PromptKeys(1, 5, 80);
  const Ids from = Shuffled(32, 25, 1);
  const Ids to = Shuffled(32, 25, 2);
  Must(worker.Fill(keys, from));
  ASSERT_OK(worker.client().Store({.keys = keys, .addresses = {Blocks{from}}}).Wait().status);
  Must(worker.kv().Poison());
  ASSERT_OK(worker.client().Load({.keys = keys, .addresses = {Blocks{to}}}).Wait().status);
  EXPECT_OK(worker.Verify(keys, to));
}

TEST_P(ClientRoundTrip, AHitLoadsInSeveralCallsUnderOneLease) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 20);
  worker.Store(keys);
  Must(worker.kv().Poison());
  const Hit hit = worker.client().Lookup(keys).get();
  for (const int64_t first : {0, 10}) {
    EXPECT_EQ(Holdings().leases(), 1);
    const Ids blocks = Range(30 + first, 10);
    ASSERT_OK(worker.client()
                  .Load({.keys = std::span(keys).subspan(first, 10),
                         .addresses = {Blocks{blocks}},
                         .lease = hit.lease,
                         .keep_lease = first == 0})
                  .Wait()
                  .status);
  }
  EXPECT_EQ(Holdings().leases(), 0);
  EXPECT_OK(worker.Verify(keys, Range(30, 20)));
}

TEST_P(ClientRoundTrip, WorkersCopyAtOnceInAPoolThatIsTooSmall) {
  StartDaemon("2MiB");
  std::vector<std::future<uint32_t>> hits;
  hits.reserve(4);
  for (uint64_t seed = 0; seed < 4; ++seed) {
    hits.push_back(std::async(std::launch::async, [this, seed] {
      Worker worker = NewWorker();
      uint32_t chunks = 0;
      for (uint64_t round = 0; round < 40; ++round) {
        const uint64_t draw = harness::Mix(seed * 100 + round);
        worker.Store(PromptKeys(draw % 7, draw % 50 + 1));
        chunks += worker.Restore(PromptKeys(draw / 7 % 7, 50));
      }
      return chunks;
    }));
  }
  for (auto& hit : hits) EXPECT_GT(hit.get(), 0);
  EXPECT_GT(Status().counters().evicted_objects(), 0);
  EXPECT_EQ(Status().host_pool().used_bytes(), Holdings().objects() * kSmallModel.block_bytes());
}

// Failure case 15.
TEST_P(ClientRoundTrip, OddSizesStraddlePinnedSegmentsAndStayExact) {
  StartDaemon("12MiB", "host_pool.segment_size: 2MiB\nhost_pool.eviction: lru");
  Worker odd = NewWorker({.layers = 5, .heads = 3, .head_size = 37, .block_tokens = 7}, 300);
  Worker huge = NewWorker({.layers = 7, .heads = 9, .head_size = 101, .block_tokens = 117}, 4);
  for (uint64_t round = 0; round < 4; ++round) {
    odd.Store(PromptKeys(round, 290));
    huge.Store(PromptKeys(round, 2));  // Each object is larger than a segment.
    EXPECT_EQ(odd.Restore(PromptKeys(round, 290)), 290);
    EXPECT_EQ(huge.Restore(PromptKeys(round, 2)), 2);
  }
}

}  // namespace
}  // namespace kvdepot::test
