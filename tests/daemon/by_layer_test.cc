// Loads by layer, as the host waits for them. gpu_test.cc has the streams that wait.

#include <csignal>

#include "server/depot/load.h"
#include "tests/support/hybrid_worker.h"
#include "tests/support/plausible_kv.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

std::vector<std::byte> LayerOf(Worker& worker, const ModelShape& shape, size_t layer) {
  harness::WorkerMemory& memory = worker.kv().memory();
  std::vector<std::byte> bytes(memory.bytes().size() / shape.layers);
  Must(memory.Read(layer * bytes.size(), bytes));
  return bytes;
}

class FaultsByLayer : public DaemonTest {
 protected:
  void ExpectEachLayerWholeWhenAnnounced(const ModelShape& shape, Worker& worker,
                                         Worker& expected) {
    worker.Store(keys_);
    Must(expected.Fill(keys_, blocks_));
    for (const uint32_t layer : {0U, 1U, 2U, 7U, 11U, shape.layers - 1}) {
      Must(worker.kv().Poison());
      const Operation load = Load(worker);
      ASSERT_TRUE(load.WaitForLayer(layer));
      FreezeDaemon();
      EXPECT_TRUE(LayerOf(worker, shape, layer) == LayerOf(expected, shape, layer)) << layer;
      ThawDaemon();
      EXPECT_EQ(load.Wait().bytes, keys_.size() * shape.block_bytes());
      EXPECT_OK(worker.Verify(keys_, blocks_));
    }
  }

  // Returns a load of which the daemon, now frozen, has finished the first layer but not all.
  Operation FreezeMidway(Worker& worker) {
    for (int attempt = 0; attempt < 200; ++attempt) {
      Operation load = Load(worker);
      EXPECT_TRUE(load.WaitForLayer(0));
      FreezeDaemon();
      if (!load.done()) return load;
      ThawDaemon();
    }
    throw std::runtime_error("no layer ever came before the end");
  }

  Operation Load(Worker& worker) {
    return worker.client().Load({.keys = keys_, .addresses = {Blocks{blocks_}}, .by_layer = true});
  }

  const std::vector<Key> keys_ = PromptKeys(1, 96);
  const Ids blocks_ = Shuffled(100, 96, 1);
};
ON_EVERY_PATH(FaultsByLayer);

TEST_P(FaultsByLayer, ALayerIsWholeWhenItIsAnnounced) {
  StartDaemon("128MiB");
  Worker worker = NewWorker(kLargeModel, 100);
  Worker expected(Backend::kCpu, kLargeModel, 100);
  ExpectEachLayerWholeWhenAnnounced(kLargeModel, worker, expected);
}

TEST_P(FaultsByLayer, AlsoWhenThinLayersSharePassesAndTheLastPassIsShort) {
  constexpr ModelShape kThin{.layers = 41, .heads = 1};
  ASSERT_EQ(depot::LayersInPass(kThin.layers, 96, 96 * kThin.block_bytes()), 11);
  StartDaemon("128MiB");
  Worker worker = NewWorker(kThin, 100);
  Worker expected(Backend::kCpu, kThin, 100);
  ExpectEachLayerWholeWhenAnnounced(kThin, worker, expected);
}

TEST_P(FaultsByLayer, AlsoFromCodedObjectsAndTheGpuCache) {
  StartDaemon("128MiB", "transfer.codec: lossless\ngpu_pool.cache_size: 32MiB");
  Worker worker = NewWorker(kLargeModel, 100);
  Worker expected(Backend::kCpu, kLargeModel, 100);
  const auto sample = PlausibleKv(3 * kLargeModel.block_bytes(), 1);
  for (Worker* each : {&worker, &expected}) Must(each->kv().UseSample(sample));
  ExpectEachLayerWholeWhenAnnounced(kLargeModel, worker, expected);
}

TEST_P(FaultsByLayer, GroupsAndWindowsAreExact) {
  StartDaemon("64MiB");
  HybridWorker worker(backend(), {{kLargeModel}, {kLargeModel, 40}, {kSmallModel}}, 32, socket());
  const std::vector<Key> keys = PromptKeys(1, 12);
  Must(worker.Store(keys).status);
  HybridWorker::Tables tables = worker.Consecutive(15, 12);
  ASSERT_OK(worker.Load(keys, tables, 0, /*by_layer=*/true).status);
  std::fill_n(tables[1].begin(), 9, 0);
  EXPECT_OK(worker.Verify(keys, tables));
}

// Failure case 37.
TEST_P(FaultsByLayer, ADaemonThatDiesMidwayEndsTheWaitAndNothingOnTopIsStored) {
  StartDaemon("128MiB");
  Worker worker = NewWorker(kLargeModel, 100);
  worker.Store(keys_);
  const Operation load = FreezeMidway(worker);
  const std::vector<Key> longer = PromptKeys(1, 97);
  const Ids last = {99};
  const StoreRequest on_top{
      .keys = longer, .first_chunk = 96, .addresses = {Blocks{last}}, .depends_on = {load}};
  EXPECT_THAT(worker.client().Store(on_top).Wait().status,
              FailsWith(StatusCode::kFailedPrecondition, "has not ended"));

  daemon().process().Signal(SIGKILL);
  EXPECT_EQ(load.Wait().unfilled_chunks.size(), 96);
  EXPECT_FALSE(load.WaitForLayer(kLargeModel.layers - 1));
  Must(daemon().Start());
  Must(worker.client().WaitUntilAttached(std::chrono::seconds(30)));
  EXPECT_THAT(worker.client().Store(on_top).Wait().status,
              FailsWith(StatusCode::kAborted, "a load that it depends on failed"));
  EXPECT_EQ(Holdings().objects(), 0);
}

TEST_P(FaultsByLayer, OneMissingChunkFailsEveryLayerAndAWholeLoadLetsAStoreFollow) {
  StartDaemon("128MiB");
  Worker worker = NewWorker(kLargeModel, 100);
  worker.Store(std::span(keys_).first(95));
  const Operation failed = Load(worker);
  EXPECT_FALSE(failed.WaitForLayer(0));
  EXPECT_THAT(failed.Wait().status, FailsWith(StatusCode::kNotFound, "chunk 95"));
  EXPECT_EQ(failed.Wait().unfilled_chunks.size(), 96);

  worker.Store(keys_);
  const Operation whole = Load(worker);
  ASSERT_TRUE(whole.WaitForLayer(kLargeModel.layers - 1));
  const Ids last = {99};
  const Operation on_top = worker.client().Store({.keys = PromptKeys(1, 97),
                                                  .first_chunk = 96,
                                                  .addresses = {Blocks{last}},
                                                  .depends_on = {whole}});
  EXPECT_EQ(on_top.Wait().stored_objects, 1);
}

TEST_P(FaultsByLayer, ItNeedsAControlEntry) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 100);
  RawClient raw(socket(), worker.kv().Options());
  Must(raw.Attach());
  v1::LoadRequest request;
  *request.mutable_transfer() = raw.TransferOf(keys_, blocks_);
  request.set_by_layer(true);
  EXPECT_THAT(raw.Call(&v1::Cache::Stub::Load, request),
              FailsWith(StatusCode::kInvalidArgument, "set transfer.control"));
}

TEST(FaultsLayersInPass, SmallerPagesShareLongerPasses) {
  EXPECT_EQ(depot::LayersInPass(32, 128, kGiB), 1);         // Llama-3.1-8B, in blocks of 64 tokens.
  EXPECT_EQ(depot::LayersInPass(32, 256, kGiB), 2);         // In blocks of 32.
  EXPECT_EQ(depot::LayersInPass(80, 512, 320 * kMiB), 15);  // One rank of 70B, in blocks of 16.
  EXPECT_EQ(depot::LayersInPass(32, 1, 8 * kMiB), 4);       // A pass has at least 1 MiB.
  EXPECT_EQ(depot::LayersInPass(4, 4096, 4 * kMiB), 4);
  EXPECT_EQ(depot::LayersInPass(4, 0, 0), 4);
}

}  // namespace
}  // namespace kvdepot::test
