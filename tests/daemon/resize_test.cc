// Changing the size of the host pool while the daemon serves.

#include <csignal>
#include <fstream>

#include "client/harness/memory_folder.h"
#include "common/limits.h"
#include "tests/support/operator_test.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;

// A prompt has 64 blocks, which is 1 MiB.
class CliResize : public OperatorTest {
 protected:
  void Start(const std::string& size) {
    StartDaemon(size, fmt::format("host_pool.path: {}\nhost_pool.segment_size: 2MiB\n"
                                  "host_pool.eviction: lru\nlease_time: 1h",
                                  pool_.path().string()));
  }
  void Resize(const std::string& size) const {
    ASSERT_THAT(Cli({"resize", size}), Exits(0, "The host pool has"));
  }
  static void Store(Worker& worker, int first, int end) {
    for (int prompt = first; prompt < end; ++prompt) worker.Store(PromptKeys(prompt, 64));
  }
  static uint32_t Restore(Worker& worker, int first, int end) {
    uint32_t chunks = 0;
    for (int prompt = first; prompt < end; ++prompt)
      chunks += worker.Restore(PromptKeys(prompt, 64));
    return chunks;
  }
  uint64_t SegmentFileBytes() const {
    uint64_t bytes = 0;
    for (const auto& file : std::filesystem::directory_iterator(pool_.path())) {
      const bool is_note = file.path().stem() == "kvdepot";
      if (file.path().extension() != ".catalog" && !is_note) bytes += file.file_size();
    }
    return bytes;
  }

  harness::MemoryFolder pool_;
};
ON_BOTH_BACK_ENDS(CliResize);

TEST_P(CliResize, ALargerPoolKeepsAllAndHoldsMore) {
  Start("3MiB");
  Worker worker = NewWorker();
  Store(worker, 0, 3);
  Resize("8MiB");
  Store(worker, 3, 8);
  EXPECT_EQ(Restore(worker, 0, 8), 8 * 64);
  EXPECT_EQ(Status().host_pool().ready_bytes(), 8 * kMiB);
  EXPECT_THAT(Cli({"config", "show"}).output,
              testing::ContainsRegex("size[^\n]*8.?MiB[^\n]*resize"));
}

TEST_P(CliResize, ASmallerPoolKeepsWhatIsPinnedOrWasUsedLastAndFreesTheRest) {
  Start("16MiB");
  Worker worker = NewWorker();
  Store(worker, 0, 15);
  Worker pinned = NewWorkerOf("pinned");
  Store(pinned, 0, 1);
  ASSERT_EQ(Cli({"pin", "--tenant", "pinned"}).code, 0);
  for (const int prompt : {14, 2, 9}) Restore(worker, prompt, prompt + 1);

  Resize("4MiB");
  EXPECT_EQ(SegmentFileBytes(), 4 * kMiB);
  EXPECT_EQ(Status().host_pool().used_bytes(), 4 * kMiB);
  for (const int prompt : {14, 2, 9}) EXPECT_EQ(Restore(worker, prompt, prompt + 1), 64);
  Store(worker, 20, 30);
  EXPECT_EQ(Restore(pinned, 0, 1), 64);
  EXPECT_EQ(Restore(worker, 20, 30), 3 * 64);
}

TEST_P(CliResize, ALeaseStillLoadsItsBytesAndTheMemoryIsFreedAfterIt) {
  Start("8MiB");
  Worker worker = NewWorker();
  Store(worker, 0, 1);
  const std::vector<Key> keys = PromptKeys(0, 64);
  const Hit hit = worker.client().Lookup(keys).get();

  // A segment of another size replaces all four.
  EXPECT_THAT(Cli({"resize", "1536KiB", "--timeout", "500ms"}), Exits(1, "still resizing"));
  EXPECT_EQ(Status().host_pool().capacity_bytes(), 1536 * kKiB);
  EXPECT_EQ(SegmentFileBytes(), 4 * kMiB);
  Worker other = NewWorker();
  Store(other, 1, 4);
  const Ids blocks = Shuffled(64, 64, 1);
  ASSERT_OK(worker.client()
                .Load({.keys = keys, .addresses = {Blocks{blocks}}, .lease = hit.lease})
                .Wait()
                .status);
  EXPECT_OK(worker.Verify(keys, blocks));

  ASSERT_TRUE(Eventually([this] { return Cli({"resize", "1536KiB"}).code == 0; }));
  EXPECT_EQ(SegmentFileBytes(), 2 * kMiB);
}

TEST_P(CliResize, LoadsAndStoresGoOnMeanwhile) {
  Start("8MiB");
  Worker hot = NewWorkerOf("pinned");
  Store(hot, 0, 1);
  ASSERT_EQ(Cli({"pin", "--all"}).code, 0);
  auto resizes = InBackground([this] {
    for (const char* size : {"3MiB", "9MiB", "1500KiB", "5MiB", "2MiB", "7MiB"}) Resize(size);
  });
  Worker worker = NewWorker();
  for (int prompt = 0; resizes.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
       ++prompt) {
    Store(worker, prompt, prompt + 1);
    Restore(worker, std::max(prompt - 2, 0), prompt + 1);
    ASSERT_EQ(Restore(hot, 0, 1), 64);
  }
}

TEST_P(CliResize, AResizedPoolSurvivesAKillWhole) {
  Start("3MiB");
  Worker worker = NewWorker();
  for (const char* size : {"4MiB", "9MiB", "6MiB"}) Resize(size);
  Store(worker, 0, 6);
  std::ofstream(daemon().folder() / "settings.yaml")
      << "host_pool: {size: 6MiB, segment_size: 2MiB, path: " << pool_.path() << "}";
  EXPECT_THAT(Cli({"reload"}).errors, testing::Not(HasSubstr("host_pool.size")));
  Must(daemon().Start());
  Worker next = NewWorker();
  EXPECT_EQ(Restore(next, 0, 6), 6 * 64);
}

TEST_P(CliResize, WhatCannotBeDoneChangesNothing) {
  Start("4MiB");
  Worker worker = NewWorker();
  Store(worker, 0, 2);
  ASSERT_EQ(Cli({"pin", "--all"}).code, 0);
  EXPECT_THAT(Cli({"resize", "2MiB"}), Exits(1, "2 MiB would be pinned in a host pool of 2 MiB"));
  EXPECT_THAT(Cli({"resize", "100TiB"}), Exits(1, "lower host_pool.size"));
  for (const char* size : {"64", "lots", "", "150%", "\xff"}) {
    EXPECT_EQ(Cli({"resize", size}).code, 2) << size;
  }
  EXPECT_EQ(Status().host_pool().capacity_bytes(), 4 * kMiB);
  EXPECT_EQ(Restore(worker, 0, 2), 2 * 64);
}

}  // namespace
}  // namespace kvdepot::test
