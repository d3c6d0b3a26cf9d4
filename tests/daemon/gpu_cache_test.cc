// The GPU cache. Without a GPU, the daemon's stand-in for it takes the same route.

#include <csignal>

#include "common/limits.h"
#include "tests/support/operator_test.h"
#include "tests/support/plausible_kv.h"

namespace kvdepot::test {
namespace {

constexpr Target kCpuStaged{"cpu", Backend::kCpu, "staged"};

class TiersGpuCache : public OperatorTest {
 protected:
  v1::GpuStatus Gpu() const { return Status().gpus(0); }
  // How many of the prompt's blocks come from the cache, once all is written back.
  uint64_t CachedBlocks(Worker& worker, const std::vector<Key>& keys) const {
    EXPECT_TRUE(Eventually([&] { return Holdings().in_use_objects() == 0; }));
    const uint64_t before = Gpu().cache_read_bytes();
    EXPECT_EQ(worker.Restore(keys), keys.size());
    return (Gpu().cache_read_bytes() - before) / kSmallModel.block_bytes();
  }
};
INSTANTIATE_TEST_SUITE_P(, TiersGpuCache, testing::Values(kCpuStaged, kCuda),
                         testing::PrintToStringParamName());

TEST_P(TiersGpuCache, KeepsWhatWasStoredOrLoadedLastAndTheRestIsWrittenBack) {
  StartDaemon("16MiB", "gpu_pool.cache_size: 512KiB");  // 32 blocks.
  Worker worker = NewWorker();
  for (uint64_t prompt = 0; prompt < 3; ++prompt) {
    worker.Store(PromptKeys(prompt, 16));
    EXPECT_EQ(CachedBlocks(worker, PromptKeys(prompt, 16)), 16);
  }
  EXPECT_EQ(CachedBlocks(worker, PromptKeys(0, 16)), 0);
  EXPECT_EQ(CachedBlocks(worker, PromptKeys(0, 16)), 16);
  EXPECT_EQ(CachedBlocks(worker, PromptKeys(2, 16)), 16);
  EXPECT_EQ(CachedBlocks(worker, PromptKeys(1, 16)), 0);
  EXPECT_THAT(Cli({"status"}).output, testing::ContainsRegex("GPU cache +512 KiB of 512 KiB used"));
}

TEST_P(TiersGpuCache, APromptLargerThanItKeepsItsHeadThere) {
  StartDaemon("16MiB", "gpu_pool.cache_size: 512KiB");
  Worker worker = NewWorker();
  worker.Store(PromptKeys(1, 60));
  EXPECT_EQ(CachedBlocks(worker, PromptKeys(1, 60)), 32);
  EXPECT_EQ(CachedBlocks(worker, PromptKeys(1, 32)), 32);
}

TEST_P(TiersGpuCache, ACopyGoesWithItsObject) {
  StartDaemon("1MiB", "gpu_pool.cache_size: 8MiB\nhost_pool.eviction: lru");
  Worker worker = NewWorker();
  for (uint64_t prompt = 0; prompt < 4; ++prompt) {
    worker.Store(PromptKeys(prompt, 32));
    EXPECT_EQ(CachedBlocks(worker, PromptKeys(prompt, 32)), 32);
  }
  EXPECT_EQ(Gpu().cache_used_bytes(), kMiB);
  ASSERT_EQ(Cli({"purge", "--all", "--yes"}).code, 0);
  EXPECT_EQ(Gpu().cache_used_bytes(), 0);

  Must(worker.kv().UseSample(PlausibleKv(kSmallModel.block_bytes(), 1)));  // Other bytes.
  worker.Store(PromptKeys(3, 32));
  EXPECT_EQ(worker.Restore(PromptKeys(3, 32)), 32);
}

TEST_P(TiersGpuCache, OthersWaitForTheWriteBackEvenOfAWorkerThatHasLeft) {
  StartDaemon("128MiB",
              "gpu_pool.cache_size: 128MiB\ntransfer.codec: lossless\ndisk: {path: disk, size: "
              "256MiB}\nfetch_timeout: 20s");
  const auto sample = PlausibleKv(3 * kLargeModel.block_bytes(), 1);
  const std::vector<Key> keys = PromptKeys(1, 64);
  const Ids blocks = Range(0, 64);
  Worker reader(Backend::kCpu, kLargeModel, 64);
  Must(reader.kv().UseSample(sample));
  reader.Attach(socket());
  Worker writer = NewWorker(kLargeModel);
  Must(writer.kv().UseSample(sample));
  writer.Store(keys);
  const Operation load = reader.client().Load({.keys = keys, .addresses = {Blocks{blocks}}});
  writer.Detach();
  ASSERT_OK(load.Wait().status);
  EXPECT_OK(reader.Verify(keys, blocks));

  reader.Detach();
  daemon().process().Signal(SIGTERM);
  ASSERT_EQ(daemon().process().Wait(absl::Minutes(1)), 0);
  Must(daemon().Start());
  writer.Attach(socket());
  EXPECT_EQ(writer.Restore(keys), 64);  // From the disk, into the cache.
  EXPECT_EQ(writer.Restore(keys), 64);
  EXPECT_EQ(Gpu().cache_read_bytes(), Status().tiers(0).read_bytes());
}

}  // namespace
}  // namespace kvdepot::test
