// The lossless codec, as workers meet it.

#include <numeric>

#include "common/limits.h"
#include "tests/support/daemon_test.h"
#include "tests/support/plausible_kv.h"

namespace kvdepot::test {
namespace {

constexpr const char* kLossless = "transfer.codec: lossless";

class TiersCodec : public DaemonTest {
 protected:
  Worker WorkerWith(const std::vector<std::byte>& sample, const ModelShape& shape = kSmallModel,
                    Backend where = backend()) {
    Worker worker(where, shape, 64);
    Must(worker.kv().UseSample(sample));
    worker.Attach(socket());
    return worker;
  }
  uint64_t UsedBytes() const { return Status().host_pool().used_bytes(); }
};
ON_BOTH_BACK_ENDS(TiersCodec);

TEST_P(TiersCodec, APoolHoldsAQuarterMoreAndTheHostReadsWhatTheGpuWrote) {
  StartDaemon("48MiB", kLossless);
  const auto sample = PlausibleKv(3 * kLargeModel.block_bytes(), 1);
  Worker worker = WorkerWith(sample, kLargeModel);
  Worker on_host = WorkerWith(sample, kLargeModel, Backend::kCpu);
  EXPECT_EQ(worker.Store(PromptKeys(1, 60)).bytes, 60 * kMiB);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 60)), 60);
  EXPECT_EQ(on_host.Restore(PromptKeys(1, 60)), 60);
  on_host.Store(PromptKeys(2, 8));
  EXPECT_EQ(worker.Restore(PromptKeys(2, 8)), 8);
}

TEST_P(TiersCodec, AutoCodesOnlyLargeStoresAndOnlyOnceThePoolIsHalfFull) {
  StartDaemon("96MiB", "transfer.codec: auto");
  Worker worker = WorkerWith(PlausibleKv(3 * kLargeModel.block_bytes(), 1), kLargeModel);
  worker.Store(PromptKeys(1, 50));
  worker.Store(PromptKeys(2, 4));
  EXPECT_EQ(UsedBytes(), 54 * kMiB);
  worker.Store(PromptKeys(3, 20));
  EXPECT_LT(UsedBytes(), 70 * kMiB);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 50)), 50);
  EXPECT_EQ(worker.Restore(PromptKeys(3, 20)), 20);
}

TEST_P(TiersCodec, AutoCodesOnceLoadsHaveHadToQueue) {
  StartDaemon("256MiB", "transfer.codec: auto");
  Worker worker = WorkerWith(PlausibleKv(3 * kLargeModel.block_bytes(), 1), kLargeModel);
  const std::vector<Key> keys = PromptKeys(1, 60);
  worker.Store(keys);
  const Ids blocks = Range(0, 60);
  std::vector<Operation> loads;
  loads.reserve(8);
  FreezeDaemon();  // So that they arrive together.
  while (loads.size() < 8)
    loads.push_back(worker.client().Load({.keys = keys, .addresses = {Blocks{blocks}}}));
  ThawDaemon();
  for (const Operation& load : loads) EXPECT_OK(load.Wait().status);
  worker.Store(PromptKeys(2, 20));
  EXPECT_LT(UsedBytes(), 76 * kMiB);
}

TEST_P(TiersCodec, EveryBitPatternSurvivesCoded) {
  StartDaemon("64MiB", kLossless);
  // One block. Each pattern is once among its like, and once beside an infinity.
  constexpr ModelShape kShape{.layers = 12, .block_tokens = 1024};
  std::vector<uint16_t> values(kShape.block_bytes() / 2);
  std::iota(values.begin(), values.begin() + 65536, 0);
  for (size_t pattern = 0; pattern < 65536; ++pattern) {
    const size_t at = 65536 + pattern * 352;
    values.at(at + pattern % 32) = pattern;
    values.at(at + (pattern + 1) % 32) = 0x7F80;
  }
  const auto bytes = std::as_bytes(std::span(values));
  Worker worker(backend(), kShape, 1);
  Must(worker.kv().UseSample({bytes.begin(), bytes.end()}));
  worker.Attach(socket());
  worker.Store(PromptKeys(1, 1, 1024));
  EXPECT_LT(UsedBytes(), kShape.block_bytes() * 4 / 5);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 1, 1024)), 1);
}

TEST_P(TiersCodec, WhatDoesNotCompressIsStoredPlain) {
  StartDaemon("96MiB", kLossless);
  Worker noise = NewWorker(kLargeModel);
  const Outcome stored = noise.Store(PromptKeys(1, 64));
  EXPECT_EQ(stored.stored_objects, 64);
  EXPECT_EQ(UsedBytes(), 64 * kMiB);
  EXPECT_EQ(noise.Restore(PromptKeys(1, 64)), 64);

  // One block in four has noise in its last layer.
  auto sample = PlausibleKv(4 * kSmallModel.block_bytes(), 1);
  harness::FillWithNoise(std::span(sample).last(kSmallModel.page_bytes()), 1);
  Worker mixed = WorkerWith(sample);
  EXPECT_EQ(mixed.Store(PromptKeys(2, 64)).stored_objects, 64);
  EXPECT_THAT(UsedBytes() - 64 * kMiB,
              testing::AllOf(testing::Gt(kMiB * 79 / 100), testing::Lt(kMiB * 95 / 100)));
  EXPECT_EQ(mixed.Restore(PromptKeys(2, 64)), 64);
}

TEST_P(TiersCodec, AnObjectLargerThanTheStagingGoesLayerByLayer) {
  StartDaemon("64MiB", std::string(kLossless) + "\ngpu_pool.staging_size: 8MiB");
  constexpr ModelShape kShape{.layers = 21, .block_tokens = 32};
  Worker worker(backend(), kShape, 4);
  Must(worker.kv().UseSample(PlausibleKv(kShape.block_bytes(), 1)));
  worker.Attach(socket());
  worker.Store(PromptKeys(1, 4, 32));
  EXPECT_LT(UsedBytes(), 4 * kShape.block_bytes() * 4 / 5);
  EXPECT_EQ(worker.Restore(PromptKeys(1, 4, 32)), 4);
}

TEST_P(TiersCodec, AQuotaCountsWhatIsStored) {
  StartDaemon("16MiB", std::string(kLossless) + "\ntenants: {default: {quota: 512KiB}}");
  Worker worker = WorkerWith(PlausibleKv(16 * kSmallModel.block_bytes(), 1));
  EXPECT_THAT(worker.Store(PromptKeys(1, 64)).stored_objects,
              testing::AllOf(testing::Ge(40), testing::Le(42)));
  EXPECT_LE(Status().tenants(0).used_bytes(), 512 * kKiB);
}

}  // namespace
}  // namespace kvdepot::test
