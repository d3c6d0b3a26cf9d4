// A disk tier whose folders and size change.

#include <random>

#include "tests/support/lower_tier_test.h"

namespace kvdepot::test {
namespace {

namespace fs = std::filesystem;

class TiersFolders : public LowerTierTest {
 protected:
  static constexpr uint32_t kLength = 12;

  static std::string Disk(const std::string& folders, int mebibytes = 8) {
    return fmt::format("disk: {{path: [{}], size: {}MiB}}\n", folders, mebibytes);
  }
  // They reach the disk in this order. A flush alone would write what is left in reverse.
  void StorePrompts(uint64_t first, uint64_t end, const std::string& tenant = "") {
    Worker worker = NewWorkerOf(tenant);
    for (uint64_t prompt = first; prompt < end; ++prompt) worker.Store(PromptKeys(prompt, kLength));
    Settle();
    Flush();
  }
  // How many hit. None may hit in part.
  uint64_t WholePrompts(uint64_t first, uint64_t end, const std::string& tenant = "") {
    Worker worker = NewWorkerOf(tenant);
    uint64_t whole = 0;
    for (uint64_t prompt = first; prompt < end; ++prompt) {
      const uint32_t hit = worker.Restore(PromptKeys(prompt, kLength));
      EXPECT_THAT(hit, testing::AnyOf(0, kLength)) << prompt;
      whole += hit / kLength;
    }
    return whole;
  }
  // Puts a file in the folder's place, or the folder back.
  void Break(const std::string& name) {
    fs::rename(daemon().folder() / name, daemon().folder() / "away");
    std::ofstream(daemon().folder() / name) << "no folder";
  }
  void Repair(const std::string& name) {
    fs::remove(daemon().folder() / name);
    fs::rename(daemon().folder() / "away", daemon().folder() / name);
  }
};
ON_THE_HOST(TiersFolders);

TEST_P(TiersFolders, FoldersShareThePromptsAndCanBeAddedRemovedAndReordered) {
  StartDaemon("16MiB", "disk: {path: a, size: 8MiB}");
  StorePrompts(0, 10);
  RestartWith(Disk("b, a, c"));
  StorePrompts(10, 70);
  RestartWith(Disk("c, d, a, b"));
  EXPECT_EQ(WholePrompts(0, 70), 70);
  EXPECT_EQ(TierState().objects(), 70 * kLength);
  EXPECT_THAT(TierState().mode(), testing::StartsWith("4 of 4 folders working"));
  uint64_t total = 0;
  for (const char* folder : {"a", "b", "c"}) {
    RestartWith(Disk(folder), SIGKILL);
    const uint64_t share = WholePrompts(0, 70);
    EXPECT_GE(share, 10) << folder;
    total += share;
  }
  EXPECT_EQ(total, 70);
}

TEST_P(TiersFolders, ChatsBehindOneSystemPromptUseAllFolders) {
  StartDaemon("16MiB", Disk("a, b, c"));
  {
    Worker worker = NewWorker();
    for (uint64_t chat = 1; chat <= 60; ++chat) {
      std::vector<Key> keys = PromptKeys(0, 4);
      std::ranges::copy(PromptKeys(chat, kLength), std::back_inserter(keys));
      worker.Store(keys);
    }
  }
  for (const char* folder : {"a", "b", "c"}) {
    RestartWith(Disk(folder));
    EXPECT_GE(TierState().objects(), 10 * kLength) << folder;
  }
}

TEST_P(TiersFolders, AFolderThatFailsAtStartOrLaterCostsOnlyItsPrompts) {
  StartDaemon("16MiB", Disk("a, b, c"));
  StorePrompts(0, 30);
  RestartWith(Disk("b"));
  const uint64_t of_b = WholePrompts(0, 30);
  ASSERT_GT(of_b, 0);

  Break("b");
  RestartWith(Disk("a, b, c"), SIGKILL);
  EXPECT_EQ(WholePrompts(0, 30), 30 - of_b);
  EXPECT_THAT(
      Cli({"status"}).output,
      testing::ContainsRegex("2 of 3 folders working.*/b.{0,2} is left out until a restart"));
  EXPECT_THAT(Cli({"doctor"}).output,
              testing::ContainsRegex("disk tier +ok[^\n]*/a.*disk tier +failed[^\n]*/b.*disk tier "
                                     "+ok[^\n]*/c"));
  Repair("b");
  Restart();
  fs::remove_all(daemon().folder() / "b");
  EXPECT_EQ(WholePrompts(0, 30), 30 - of_b);
  StorePrompts(30, 60);
  EXPECT_EQ(TierState().dropped_objects(), 0);
  EXPECT_THAT(TierState().mode(), testing::StartsWith("2 of 3"));
  Restart(SIGKILL);
  EXPECT_EQ(WholePrompts(30, 60), 30);
}

TEST_P(TiersFolders, APurgeReachesAFolderThatWasAbsentOrFailing) {
  StartDaemon("16MiB", Disk("a, b"));
  for (const char* tenant : {"x", "y", "kept"}) StorePrompts(0, 12, tenant);
  RestartWith(Disk("a"));
  EXPECT_EQ(Cli({"purge", "--yes", "--tenant", "x"}).code, 0);
  Break("b");
  RestartWith(Disk("a, b"));
  EXPECT_THAT(Cli({"purge", "--yes", "--tenant", "y"}), Exits(1, "a folder has missed the purge"));
  Repair("b");
  for (const char* folders : {"b, a", "b", "a, b"}) {
    RestartWith(Disk(folders));
    EXPECT_EQ(WholePrompts(0, 12, "x") + WholePrompts(0, 12, "y"), 0);
  }
  EXPECT_EQ(WholePrompts(0, 12, "kept"), 12);

  RestartWith(Disk("b"));
  EXPECT_EQ(Cli({"purge", "--yes", "--all"}).code, 0);
  StorePrompts(0, 12, "x");
  RestartWith(Disk("a, b"));
  EXPECT_EQ(WholePrompts(0, 12, "kept"), 0);
  EXPECT_EQ(WholePrompts(0, 12, "x"), 12);
}

TEST_P(TiersFolders, BadListsAreRefusedAndAFolderWithACommaIsNoList) {
  StartDaemon("16MiB", Disk("'a,b'"));
  const auto second = [this](const std::string& folders) {
    return RunScript(R"(cd "$1"; exec kvdepotd --socket second.sock --host-pool-size 1MiB )"
                     "--disk-size 8MiB --disk-path " +
                         folders,
                     {daemon().folder()});
  };
  EXPECT_THAT(second("a,b"), Exits(1, "another kvdepotd is using"));
  EXPECT_THAT(second("x,./x/"), Exits(2, "is there twice"));
  EXPECT_THAT(second("settings.yaml/x,settings.yaml/y"), Exits(1, "none of its folders"));
}

// Failure case 59. The ring has wrapped, so the prompts lie all over it.
TEST_P(TiersFolders, ANewSizeKeepsAllThatFits) {
  StartDaemon("64MiB", Disk("disk", 32));
  for (uint64_t first = 0; first < 240; first += 80) {
    StorePrompts(first, first + 80);
    Restart();
  }
  const uint64_t held = TierState().objects();
  ASSERT_GT(held, 2000);
  for (const int size : {33, 64, 32}) {
    RestartWith(Disk("disk", size), SIGKILL);
    EXPECT_GE(TierState().objects(), size == 32 ? held - 4 : held) << size;
    EXPECT_EQ(WholePrompts(75, 240), 165) << size;
  }
  RestartWith(Disk("disk", 16), SIGKILL);
  EXPECT_GT(TierState().used_bytes(), TierState().capacity_bytes() * 99 / 100);
  EXPECT_EQ(WholePrompts(158, 240), 82);

  RestartWith(Disk("disk", 64), SIGKILL);  // The new room is used before anything is overwritten.
  StorePrompts(240, 320);
  StorePrompts(320, 400);
  Restart(SIGKILL);
  EXPECT_EQ(WholePrompts(158, 400), 242);
}

// Failure case 59.
TEST_P(TiersFolders, ASmallerSizeKeepsThePromptsHead) {
  StartDaemon("16MiB", Disk("disk", 8));
  NewWorker(kSmallModel, 400).Store(PromptKeys(1, 400));
  RestartWith(Disk("disk", 4));
  EXPECT_GE(NewWorker(kSmallModel, 400).Restore(PromptKeys(1, 400)), 246);  // Of 250 that fit.
}

// Failure case 59.
TEST_P(TiersFolders, KillsAmidResizesLoseNothingThatFits) {
  StartDaemon("16MiB", Disk("disk", 32));
  StorePrompts(0, 60);
  std::mt19937 random(1);
  int interrupted = 0;
  for (int round = 0; round < 200 && interrupted < 12; ++round) {
    const fs::path journal = daemon().folder() / "disk/kvdepot.resize";
    std::ofstream(daemon().folder() / "settings.yaml")
        << "host_pool.size: 16MiB\n"
        << Disk("disk", round % 2 == 0 ? 13 + round % 5 : 40);
    Must(daemon().Launch());
    while (!exists(journal) && !daemon().process().Wait({}) &&
           daemon().process().errors().find("is serving") == std::string::npos) {
    }
    absl::SleepFor(absl::Microseconds(random() % 30'000));
    daemon().process().Signal(SIGKILL);
    daemon().process().Wait(absl::Minutes(1));
    interrupted += exists(journal) ? 1 : 0;
  }
  EXPECT_GT(interrupted, 0);
  Must(daemon().Start());
  EXPECT_EQ(WholePrompts(0, 60), 60);
}

}  // namespace
}  // namespace kvdepot::test
