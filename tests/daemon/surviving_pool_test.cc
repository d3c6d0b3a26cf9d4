// A host pool that outlives its daemon.

#include <csignal>
#include <fstream>
#include <random>
#include <set>

#include "client/harness/memory_folder.h"
#include "common/limits.h"
#include "tests/support/operator_test.h"

namespace kvdepot::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

void Overwrite(const fs::path& file, size_t offset, const std::string& bytes) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  stream.seekp(static_cast<std::streamoff>(offset)) << bytes;
}

class FaultsSurvivingPool : public OperatorTest {
 protected:
  std::string Settings(const std::string& more = "") const {
    return fmt::format("host_pool.path: {}\nhost_pool.segment_size: 2MiB\n{}",
                       pool_.path().string(), more);
  }
  void Start(const std::string& size = "8MiB", const std::string& more = "") {
    StartDaemon(size, Settings(more));
    ASSERT_TRUE(Eventually([this] { return Log().find("ready after") != std::string::npos; }));
  }
  void Stop(int signal) {
    daemon().process().Signal(signal);
    ASSERT_TRUE(daemon().process().Wait(absl::Seconds(60)));
  }
  std::string Log() { return daemon().process().errors(); }

  std::set<std::string> Files() const {
    std::set<std::string> names;
    for (const auto& entry : fs::directory_iterator(pool_.path()))
      names.insert(entry.path().filename());
    return names;
  }

  harness::MemoryFolder pool_;
};
ON_BOTH_BACK_ENDS(FaultsSurvivingPool);

TEST_P(FaultsSurvivingPool, AnAttachedWorkerHitsAgainAfterEachStopAndKill) {
  Start();
  Worker worker = NewWorkerOf("chat", "a model");
  int prompts = 0;
  for (const int signal : {SIGTERM, SIGKILL, SIGKILL, SIGTERM}) {
    worker.Store(PromptKeys(++prompts, 50));
    Stop(signal);
    Must(daemon().Start());
    EXPECT_THAT(Log(), HasSubstr(fmt::format("has kept {} objects", 50 * prompts)));
    ASSERT_TRUE(Eventually([&] { return worker.client().Lookup({}).get().status.ok(); }));
    for (int seed = 1; seed <= prompts; ++seed) EXPECT_EQ(worker.Restore(PromptKeys(seed, 50)), 50);
  }
  EXPECT_THAT(Files(), ElementsAre("kvdepot.catalog", "kvdepot.namespaces", "kvdepot.purges",
                                   "kvdepot.segment.0", "kvdepot.segment.1", "kvdepot.segment.2",
                                   "kvdepot.segment.3"));
}

// A daemon that wrote format 1 was killed with these files in its folder.
TEST_P(FaultsSurvivingPool, APoolOfFormat1IsTakenOver) {
  const std::string sample = harness::ProgramPath("../share/kvdepot/fixtures/pool-v1.tar.gz");
  ASSERT_EQ(RunScript(R"(mkdir -p "$2" && tar -xzof "$1" -C "$2")", {sample, pool_.path()}).code,
            0);
  Start();
  EXPECT_EQ(NewWorker(kTinyModel).Restore(PromptKeys(1, 20)), 20);
}

TEST_P(FaultsSurvivingPool, KillsAmidStoresAndEvictionsLeaveOnlyWholeObjects) {
  constexpr ModelShape kShape{.layers = 16, .heads = 2, .compressible = true};  // 256 KiB a block.
  std::mt19937 random(1);
  Start("24MiB", "transfer.codec: lossless");
  for (int life = 0; life < 12; ++life) {
    Worker worker = NewWorker(kShape, 32);
    worker.Store(PromptKeys(2 * life, 24));
    const std::vector<Key> keys = PromptKeys(2 * life + 1, 32);
    const Ids blocks = Range(0, 32);
    Must(worker.Fill(keys, blocks));
    const Operation store = worker.client().Store({.keys = keys, .addresses = {Blocks{blocks}}});
    absl::SleepFor(absl::Microseconds(random() % 8000));
    Stop(SIGKILL);
    const bool acknowledged = store.Wait().status.ok();
    Must(daemon().Start());
    EXPECT_THAT(Log(), Not(HasSubstr("cold start")));

    Worker next = NewWorker(kShape, 32);
    for (int seed = 0; seed < 2 * life; ++seed) next.Restore(PromptKeys(seed, 32));
    EXPECT_EQ(next.Restore(PromptKeys(2 * life, 24)), 24);
    EXPECT_GE(next.Restore(keys), acknowledged ? 32 : 0);
  }
}

TEST_P(FaultsSurvivingPool, WhatAGpuCacheHasWrittenBackComesBack) {
  PrepareDaemon();
  std::ofstream(daemon().folder() / "settings.yaml")
      << "host_pool.size: 8MiB\ntransfer.path: staged\n"
      << Settings("gpu_pool.cache_size: 4MiB");
  Must(daemon().Start());
  NewWorker().Store(PromptKeys(1, 50));
  ASSERT_GT(Status().gpus(0).cache_used_bytes(), 0);
  ASSERT_TRUE(Eventually([this] { return Holdings().in_use_objects() == 0; }));
  Must(daemon().Start());
  EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 50)), 50);
}

TEST_P(FaultsSurvivingPool, APurgedObjectStaysAwayEvenIfALeaseStillHeldIt) {
  Start();
  {
    Worker purged = NewWorkerOf("purged");
    purged.Store(PromptKeys(1, 20));
    NewWorkerOf("kept").Store(PromptKeys(1, 20));
    ASSERT_EQ(purged.client().Lookup(PromptKeys(1, 20)).get().chunks, 20);
    ASSERT_EQ(Cli({"purge", "--yes", "--tenant", "purged"}).code, 0);
    purged.Store(PromptKeys(2, 5));
    Stop(SIGKILL);
  }
  Must(daemon().Start());
  EXPECT_EQ(Status().host_pool().used_bytes(), 25 * kSmallModel.block_bytes());
  EXPECT_EQ(NewWorkerOf("purged").Restore(PromptKeys(1, 20)), 0);
  EXPECT_EQ(NewWorkerOf("purged").Restore(PromptKeys(2, 5)), 5);
  EXPECT_EQ(NewWorkerOf("kept").Restore(PromptKeys(1, 20)), 20);
}

TEST_P(FaultsSurvivingPool, AModelCanBeListedFlushedAndPurgedBeforeItsWorkersReturn) {
  Start();
  NewWorkerOf("chat", "a model").Store(PromptKeys(1, 20));
  const fs::path disk = pool_.path() / "disk";
  Start("8MiB", fmt::format("disk: {{path: {}, size: 16MiB}}", disk.string()));
  const Json listed = CliJson({"namespaces"})["namespaces"][0];
  EXPECT_EQ(listed["namespace"]["model"], "a model");
  EXPECT_EQ(listed["tenant"], "chat");
  EXPECT_EQ(CliJson({"flush"})["objects"], 20);

  ASSERT_EQ(Cli({"purge", "--yes", "a model"}).code, 0);
  Must(daemon().Start());
  EXPECT_EQ(NewWorkerOf("chat", "a model").Restore(PromptKeys(1, 20)), 0);
}

TEST_P(FaultsSurvivingPool, PinsAndTheOrderOfEvictionAreKept) {
  Start("2MiB", "host_pool.eviction: lru");
  NewWorkerOf("pinned").Store(PromptKeys(1, 32));
  ASSERT_EQ(Cli({"pin", "--tenant", "pinned"}).code, 0);
  {
    Worker worker = NewWorker();
    for (const int seed : {2, 3, 4}) worker.Store(PromptKeys(seed, 32));
    EXPECT_EQ(worker.Restore(PromptKeys(2, 32)), 32);
  }
  Must(daemon().Start());
  Worker worker = NewWorker();
  worker.Store(PromptKeys(5, 40));
  EXPECT_EQ(NewWorkerOf("pinned").Restore(PromptKeys(1, 32)), 32);
  EXPECT_EQ(worker.Restore(PromptKeys(2, 32)), 32);
  EXPECT_EQ(worker.Restore(PromptKeys(3, 32)), 0);
  EXPECT_EQ(worker.Restore(PromptKeys(4, 32)), 24);
}

TEST_P(FaultsSurvivingPool, APoolOfAnotherSizeKeepsWhatFits) {
  Start("1MiB");
  NewWorker().Store(PromptKeys(1, 64));
  Start("5MiB");
  for (int seed = 2; seed <= 5; ++seed) NewWorker().Store(PromptKeys(seed, 64));
  EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 64)), 64);

  Start("2MiB");
  EXPECT_THAT(Log(), HasSubstr("192 objects lay beyond the pool's new size"));
  EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 64)), 64);
  EXPECT_THAT(Files(), ElementsAre("kvdepot.catalog", "kvdepot.namespaces", "kvdepot.purges",
                                   "kvdepot.segment.0"));

  Start("2MiB", "host_pool.max_objects: 10");
  EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 64)), 10);
}

TEST_P(FaultsSurvivingPool, APoolThatIsDamagedOrTooNewIsAColdStart) {
  const fs::path catalog = pool_.path() / "kvdepot.catalog";
  const fs::path segment = pool_.path() / "kvdepot.segment.0";
  const std::vector<std::pair<std::string, std::function<void()>>> cases = {
      {"format version 2", [&] { Overwrite(catalog, 8, "\x02"); }},
      {"header is damaged", [&] { Overwrite(catalog, 0, "junk"); }},
      {"a record in the catalog is damaged", [&] { Overwrite(catalog, 88, std::string(88, 1)); }},
      {"catalog has been cut short", [&] { fs::resize_file(catalog, 100); }},
      {"segment.0 has been changed", [&] { Overwrite(segment, 5000, "x"); }},
      {"segment.0 has been cut short", [&] { fs::resize_file(segment, 4096); }},
      {"cannot open kvdepot.segment.0", [&] { fs::remove(segment); }},
  };
  Start("2MiB");
  for (const int signal : {SIGTERM, SIGKILL}) {
    for (const auto& [cause, damage] : cases) {
      SCOPED_TRACE(cause);
      EXPECT_EQ(NewWorker().Store(PromptKeys(1, 20)).stored_objects, 20);
      Stop(signal);
      damage();
      Start("2MiB");
      EXPECT_THAT(Log(), testing::AllOf(HasSubstr("this is a cold start"), HasSubstr(cause)));
      EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 20)), 0);
    }
  }
}

TEST_P(FaultsSurvivingPool, AStartThatFailsLeavesThePoolAsItWas) {
  Start();
  NewWorker().Store(PromptKeys(1, 20));
  const auto run = [this](const fs::path& path, const std::string& flag) {
    return RunProgram({"kvdepotd", "--socket", daemon().folder() / "other", "--host-pool-path",
                       path, "--host-pool-size=8MiB", "--disk-size=8MiB", flag});
  };
  const std::string bad_disk = "--disk-path=/dev/null/disk";
  EXPECT_THAT(run(pool_.path(), bad_disk), Exits(1, "another kvdepotd has its pool in"));
  EXPECT_THAT(run("/proc", bad_disk), Exits(1, "neither on tmpfs nor on hugetlbfs"));
  Stop(SIGTERM);
  EXPECT_THAT(run(pool_.path(), bad_disk), Exits(1, "/dev/null/disk"));
  Start();
  EXPECT_EQ(NewWorker().Restore(PromptKeys(1, 20)), 20);
}

}  // namespace
}  // namespace kvdepot::test
