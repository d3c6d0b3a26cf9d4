// Pinning one prompt, quotas on the disk, and both across restarts.

#include "client/harness/memory_folder.h"
#include "tests/support/lower_tier_test.h"

namespace kvdepot::test {
namespace {

class TiersControls : public LowerTierTest {
 protected:
  static void Flood(Worker& worker, uint64_t first_prompt) {
    for (uint64_t prompt = first_prompt; prompt < first_prompt + 4; ++prompt)
      worker.Store(PromptKeys(prompt, 32));
  }
  uint64_t PinnedChunks() const {
    return CliJson({"namespaces"})["namespaces"][0]["pinned_bytes"].get<uint64_t>() /
           kSmallModel.block_bytes();
  }
  Json QuotaOf(const std::string& tenant) const {
    return CliJson({"quota", tenant})["tenants"].at(0);
  }
};
ON_THE_HOST(TiersControls);

TEST_P(TiersControls, OnePromptIsPinnedByItsRequest) {
  StartDaemon("1MiB", "host_pool.eviction: lru");
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 12);
  worker.client().Lookup(keys, {.request_id = "chatcmpl-warm-up-1f"}).get();
  EXPECT_THAT(Cli({"pin", "--request", "warm-up"}), Exits(1, "send it again"));
  worker.Store(keys);
  worker.Store(PromptKeys(2, 12));
  EXPECT_THAT(Cli({"pin", "--request", "warm-up", "--tokens", "15"}),
              Exits(2, "less than a chunk"));
  EXPECT_THAT(Cli({"pin", "--request", "warm-up", "--tokens", "170"}),
              Exits(0, "Pinned 10 objects"));
  Flood(worker, 10);
  EXPECT_EQ(worker.Restore(keys), 10);
  EXPECT_EQ(worker.Restore(PromptKeys(2, 12)), 0);

  // This time the engine's own cache has all of it.
  worker.client().Lookup({}, {.request_id = "again", .first_chunk = 10, .parent = keys[9]}).get();
  EXPECT_THAT(Cli({"unpin", "--request", "again"}), Exits(0, "Unpinned 10 objects"));
  Flood(worker, 20);
  EXPECT_EQ(worker.Restore(keys), 0);
}

TEST_P(TiersControls, PinsAndQuotasOutlastARestartWhereTheCacheDoes) {
  const harness::MemoryFolder pool;
  StartDaemon();
  for (const std::string& place :
       {std::string(kOnDisk), "host_pool.path: " + pool.path().string() + "\n"}) {
    RestartWith(place + "tenants: {default: {quota: 8MiB}}");
    NewWorker().Store(PromptKeys(1, 8));
    ASSERT_THAT(Cli({"pin", "pretend"}), Exits(0, "Pinned 8 objects"));
    ASSERT_THAT(Cli({"quota", "default", "1MiB"}), Exits(0, ""));
    Flush();
    Restart(SIGKILL);
    EXPECT_EQ(QuotaOf("default")["quota_bytes"], kMiB);
    EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 8)), 8);
    EXPECT_EQ(PinnedChunks(), 8);

    ASSERT_THAT(Cli({"unpin", "--all"}), Exits(0, ""));
    RestartWith(place + "tenants: {default: {quota: 4MiB}}", SIGKILL);
    EXPECT_EQ(QuotaOf("default")["quota_bytes"], 4 * kMiB);
    EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 8)), 8);
    EXPECT_EQ(PinnedChunks(), 0);
  }
}

TEST_P(TiersControls, ATenantAtItsDiskQuotaLosesItsOwnOldestAndNotAnothers) {
  StartDaemon("16MiB",
              "disk: {path: disk, size: 4MiB}\ntenants: {busy: {disk_quota: 1MiB}, quiet: {}}");
  NewWorkerOf("quiet").Store(PromptKeys(1, 64));
  Worker busy = NewWorkerOf("busy");
  for (uint64_t prompt = 1; prompt <= 40; ++prompt) {
    busy.Store(PromptKeys(prompt, 16));
    Settle();
  }
  EXPECT_EQ(QuotaOf("busy")["disk_used_bytes"], kMiB);
  ASSERT_THAT(Cli({"quota", "busy", "512KiB", "--disk"}), Exits(0, "100.0%"));
  busy.Detach();
  Restart(SIGKILL);
  EXPECT_EQ(QuotaOf("busy")["disk_used_bytes"], 512 * kKiB);
  EXPECT_EQ(NewWorkerOf("quiet").Restore(PromptKeys(1, 64)), 64);
  for (const uint64_t prompt : {38, 39, 40}) {
    EXPECT_EQ(NewWorkerOf("busy").Restore(PromptKeys(prompt, 16)), prompt == 38 ? 0 : 16);
  }

  // A flush keeps the head of a prompt that is longer than the quota.
  NewWorkerOf("busy").Store(PromptKeys(50, 64));
  Restart();
  EXPECT_EQ(NewWorkerOf("busy").Restore(PromptKeys(50, 64)), 32);
}

}  // namespace
}  // namespace kvdepot::test
