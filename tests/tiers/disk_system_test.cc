// The disk tier on a system that refuses something, fills up, or stalls.

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <fstream>
#include <future>

#include "server/tiers/deadline_executor.h"
#include "server/tiers/disk/lane.h"
#include "tests/tiers/disk_test.h"

namespace kvdepot::test::stores {
namespace {

using testing::Contains;
using tiers::disk::IoQueue;

class TiersDiskSystem : public DiskTest {
 protected:
  // Filters and mounts then hold only for that thread, and those it starts.
  void OnOwnThread(const std::function<void()>& body) {
    std::async(std::launch::async, [&] {
      body();
      tier_.reset();
    }).get();
  }

  void OnFileSystem(const char* type, const char* settings, const std::function<void()>& body) {
    OnOwnThread([&] {
      if (unshare(CLONE_NEWNS) != 0 || mount("", "/", "", MS_REC | MS_PRIVATE, nullptr) != 0 ||
          mount(type, scratch_.path().c_str(), type, 0, settings) != 0) {
        GTEST_SKIP() << "this user may not mount a file system";
      }
      body();
    });
  }

  void ExpectRoundTrip() {
    const Records records = Numbered(Open(), 0, 3, kMiB + 5);
    EXPECT_EQ(Put(*tier_, records), Tally{.written = 3});
    EXPECT_EQ(Get(Open(), records), Hits(3));
  }
};

TEST_F(TiersDiskSystem, UsesWhatIsAvailableUnlessToldNotTo) {
  std::array<uint64_t, 15> parameters{};
  const UniqueFd ring(static_cast<int>(syscall(SYS_io_uring_setup, 1, parameters.data())));
  const UniqueFd file(open((scratch_.path() / "direct").c_str(), O_CREAT | O_DIRECT, 0600));
  EXPECT_EQ(Open().GetReport().mode, std::string(ring.valid() ? "io_uring" : "threads") +
                                         (file.valid() ? ", direct" : ", buffered"));
  options_.io = tiers::IoMode::kFallback;
  EXPECT_EQ(Open().GetReport().mode, "threads, buffered");
}

TEST_F(TiersDiskSystem, UsesThreadsWhereIoUringIsForbidden) {
  OnOwnThread([&] {
    std::array<sock_filter, 4> steps = {
        {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog filter = {steps.size(), steps.data()};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0) {
      GTEST_SKIP() << "this kernel has no seccomp";
    }
    EXPECT_THAT(Probe(options_), Contains(Finds(Finding::kWarning, "seccomp")));
    ExpectRoundTrip();
    EXPECT_THAT(tier_->GetReport().mode, testing::StartsWith("threads"));
  });
}

TEST_F(TiersDiskSystem, UsesThePageCacheWhereThereIsNoDirectIo) {
  OnFileSystem("ramfs", "", [&] {
    EXPECT_THAT(Probe(options_), Contains(Finds(Finding::kWarning, "no direct I/O")));
    ExpectRoundTrip();
    EXPECT_THAT(tier_->GetReport().mode, testing::EndsWith("buffered"));
  });
}

// Failure case 28.
TEST_F(TiersDiskSystem, AFullDiskFailsWritesOnceAndStillReadsAndPurges) {
  OnFileSystem("tmpfs", "size=10m", [&] {
    const auto fill = [&] {
      std::ofstream(scratch_.path() / "ballast") << std::string(10 * kMiB, 'x');
    };
    const Records records = Numbered(Open(), 0, 6, 256 * kKiB);
    fill();
    EXPECT_EQ(Put(*tier_, {records[0], records[1]}), Tally{.written = 2});  // Its space is its own.

    // As on a file system that copies on write, take that space away.
    const UniqueFd data(open(File("data.0").c_str(), O_WRONLY));
    ASSERT_EQ(fallocate(data.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 512 * kKiB, kMiB),
              0);
    fill();
    EXPECT_EQ(Put(*tier_, records), (Tally{.present = 2, .failed = 4}));
    EXPECT_EQ(Get(*tier_, records), "110000");
    EXPECT_EQ(tier_->GetReport().failures, 1);
    EXPECT_THAT(tier_->GetReport().last_error, FailsWith(StatusCode::kResourceExhausted, "space"));
    EXPECT_OK(tier_->Purge(Breadth::kNamespace, kScope, Soon()));

    remove(scratch_.path() / "ballast");
    const Records later = Numbered(*tier_, 0, 6, 256 * kKiB);
    EXPECT_TRUE(Eventually([&] { return Put(*tier_, later).written == 6; }));
    EXPECT_TRUE(tier_->GetReport().reachable);
    EXPECT_NE(GenerationOf(Open()), records[0].generation);
  });
}

// An empty pipe stands in for a disk that does not answer.
TEST(TiersDiskLane, AStalledDiskMissesTheDeadlineThenIsDownThenRecovers) {
  absl::StatusOr<std::unique_ptr<IoQueue>> queue = tiers::disk::OpenUringQueue();
  if (!queue.ok()) GTEST_SKIP() << queue.status();
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  tiers::disk::Lane lane(*std::move(queue), /*patience=*/absl::Milliseconds(500));
  const UniqueFd out(ends[0]);
  const UniqueFd in(ends[1]);

  std::string taken;
  const auto read = [&](absl::Time deadline) {
    const tiers::disk::Piece piece{.bytes = 1, .file = out.get()};
    const auto take = [&](const auto&, auto bytes) { taken += static_cast<char>(Must(bytes)[0]); };
    return lane.Read({&piece, 1}, take, deadline);
  };
  EXPECT_THAT(read(absl::Now() + absl::Milliseconds(200)),
              FailsWith(StatusCode::kDeadlineExceeded, "in time"));
  EXPECT_THAT(read(Soon()), FailsWith(StatusCode::kUnavailable, "no answer for 500ms"));

  const std::string answers = std::string(4096, 'a') + std::string(4096, 'b');
  ASSERT_EQ(write(in.get(), answers.data(), answers.size()), 8192);
  EXPECT_TRUE(Eventually([&] { return read(Soon()).ok(); }));
  EXPECT_EQ(taken, "b");  // The late answer to the first read went nowhere.
}

TEST(TiersDeadlineExecutor, AStuckOneHoldsUpNoCallerAndNothingQueuesBehindIt) {
  std::promise<void> release;
  int runs = 0;
  tiers::DeadlineExecutor executor;
  const auto stuck = [&, released = release.get_future().share()] {
    ++runs;
    released.wait();
    return absl::OkStatus();
  };
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(absl::IsDeadlineExceeded(executor.Run(stuck, absl::Now() + absl::Milliseconds(5))));
  }
  release.set_value();
  EXPECT_OK(executor.Run(stuck, Soon()));
  EXPECT_EQ(runs, 2);
}

}  // namespace
}  // namespace kvdepot::test::stores
