// Who may hit whose objects, and for how long they are kept.

#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

class FaultsSharing : public DaemonTest {};
ON_BOTH_BACK_ENDS(FaultsSharing);

template <typename Change>
Worker::Edit EachLayer(Change change) {
  return [change](ClientOptions& options) {
    for (Layer& layer : options.layout->layers) change(layer);
  };
}

// Failure case 3.
TEST_P(FaultsSharing, LayoutsOfEqualSizeNeverHitEachOther) {
  StartDaemon();
  const std::vector<Key> keys = PromptKeys(1, 8);
  std::vector<Worker> workers;
  workers.push_back(NewWorker());
  workers.push_back(NewWorker({.layers = 4, .heads = 4, .head_size = 16}));
  workers.push_back(NewWorker({.layers = 2, .heads = 4, .head_size = 32}));
  workers.push_back(NewWorker({.layers = 4, .heads = 1, .head_size = 32, .block_tokens = 32}));
  workers.push_back(NewWorker(kSmallModel, 64, EachLayer([](Layer& layer) {  // Heads before tokens.
                                layer.tensors[0].axes[2].stride = 64;
                                layer.tensors[0].axes[3].stride = 1024;
                              })));
  workers.push_back(NewWorker(kSmallModel, 64, EachLayer([](Layer& layer) { layer.name += "'"; })));
  for (Worker& worker : workers) {
    EXPECT_EQ(worker.HitChunks(keys), 0);
    EXPECT_EQ(worker.Store(keys).bytes, 8 * kSmallModel.block_bytes());
  }
  for (Worker& worker : workers) EXPECT_EQ(worker.HitChunks(keys), 8);
  EXPECT_EQ(workers[1].Restore(keys), 8);
}

// Failure cases 5 and 6.
TEST_P(FaultsSharing, AnotherModelDtypeOrTenantMisses) {
  StartDaemon();
  const std::vector<Key> keys = PromptKeys(1, 8);
  const auto base = [](ClientOptions& options) {
    options.tenant = "a";
    options.name_space.attributes = {{"kv_scale", "1"}};
  };
  NewWorker(kSmallModel, 64, base).Store(keys);
  const std::vector<Worker::Edit> changes = {
      [](auto& options) { options.tenant = "b"; },
      [](auto& options) { options.tenant = ""; },
      [](auto& options) { options.name_space.model = "other"; },
      [](auto& options) { options.name_space.revision = "2"; },
      [](auto& options) { options.name_space.attributes = {{"kv_scale", "2"}}; },
      [](auto& options) { options.name_space.attributes = {{"kv_scal", "e1"}}; },
      EachLayer([](Layer& layer) { layer.dtype.name = "float16"; }),
      EachLayer([](Layer& layer) { layer.window_tokens = 4096; }),
  };
  const Ids blocks = Range(0, 8);
  for (const Worker::Edit& change : changes) {
    Worker other = NewWorker(kSmallModel, 64, [&](ClientOptions& options) {
      base(options);
      change(options);
    });
    EXPECT_EQ(other.HitChunks(keys), 0);
    EXPECT_FALSE(
        other.client().Load({.keys = keys, .addresses = {Blocks{blocks}}}).Wait().status.ok());
    EXPECT_OK(other.VerifyUntouched());
  }
  EXPECT_EQ(NewWorker(kSmallModel, 64, base).Restore(keys), 8);
}

// Failure case 5.
TEST_P(FaultsSharing, AnotherAdapterImageOrSaltMisses) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<int32_t> tokens(128, 7);
  const KeyScope scope{.adapter = "a1", .salt = "s1", .media = {{40, "cat"}}};
  worker.Store(KeysFromTokens(tokens, 16, scope));
  EXPECT_EQ(worker.Restore(KeysFromTokens(tokens, 16, scope)), 8);
  EXPECT_EQ(worker.Restore(KeysFromTokens(tokens, 16, {"a2", "s1", scope.media})), 0);
  EXPECT_EQ(worker.Restore(KeysFromTokens(tokens, 16, {"a1", "s2", scope.media})), 0);
  // The text before the image is still shared.
  EXPECT_EQ(worker.Restore(KeysFromTokens(tokens, 16, {"a1", "s1", {{40, "dog"}}})), 2);
}

// Failure case 12.
TEST_P(FaultsSharing, AbandonedAndTwiceReleasedLeasesLeaveNoPin) {
  StartDaemon("1MiB", "lease_time: 200ms");
  Worker flooder = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  flooder.Store(keys);
  Worker worker(backend(), kSmallModel, 64);
  RawClient raw(socket(), worker.kv().Options());
  Must(raw.Attach());
  for (int i = 0; i < 10'000; ++i) ASSERT_NE(Must(raw.Lookup(keys)).lease(), 0);
  EXPECT_TRUE(Eventually([&] { return Holdings().leases() + Holdings().in_use_objects() == 0; }));
  EXPECT_EQ(flooder.Store(PromptKeys(2, 64)).stored_objects, 64);  // The whole pool.
}

// Failure case 12.
TEST_P(FaultsSharing, ReleasingTwiceLeavesOtherHoldersProtected) {
  StartDaemon("1MiB", "lease_time: 10m");
  Worker holder = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  holder.Store(keys);
  const Hit held = holder.client().Lookup(keys).get();

  RawClient raw(socket(), holder.kv().Options());
  Must(raw.Attach());
  for (int i = 0; i < 10'000; ++i) {
    const uint64_t lease = Must(raw.Lookup(keys)).lease();
    ASSERT_OK(raw.Release(lease));
    ASSERT_THAT(raw.Release(lease), FailsWith(StatusCode::kNotFound, "lease"));
  }
  EXPECT_EQ(Holdings().in_use_objects(), 8);
  const Outcome flood = holder.Store(PromptKeys(2, 64));
  EXPECT_EQ(flood.stored_objects, 56);
  EXPECT_EQ(flood.shed_objects, 8);
  EXPECT_EQ(holder.Restore(keys), 8);

  holder.client().Release(held.lease);
  EXPECT_TRUE(Eventually([&] { return Holdings().in_use_objects() == 0; }));
}

// Failure case 18.
TEST_P(FaultsSharing, AChainStoredInTenCallsIsEvictedTailFirst) {
  StartDaemon("1600KiB");  // 100 objects.
  Worker worker = NewWorker(kSmallModel, 100);
  const std::vector<Key> keys = PromptKeys(1, 100);
  Must(worker.Fill(keys, Range(0, 100)));
  std::vector<Operation> stores;
  for (uint32_t first = 0; first < 100; first += 10) {
    const Ids blocks = Range(first, 10);
    stores.push_back(worker.client().Store({.keys = std::span(keys).first(first + 10),
                                            .first_chunk = first,
                                            .addresses = {Blocks{blocks}}}));
  }
  for (const Operation& store : stores) EXPECT_EQ(store.Wait().stored_objects, 10);

  worker.Store(PromptKeys(2, 30));
  EXPECT_EQ(Status().counters().evicted_objects(), 30);
  EXPECT_EQ(worker.Restore(keys), 70);
}

}  // namespace
}  // namespace kvdepot::test
