// The daemon as a container has it: in namespaces of its own, and under a limit on memory.

#include "common/limits.h"
#include "tests/sanitizers/skip.h"
#include "tests/support/operator_test.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;

#define SKIP_WITHOUT_NAMESPACES()                                                         \
  if (const Result probe = RunScript("unshare -mpif --mount-proc true"); probe.code != 0) \
  GTEST_SKIP() << "cannot make namespaces: " << probe.errors

// Runs `script` with mount, PID, IPC, network and host-name namespaces, a /dev/shm and a /tmp of
// its own, and `folder` at /mnt. The program that it execs has PID 1.
std::unique_ptr<harness::Process> StartContainer(const std::string& folder,
                                                 const std::string& script) {
  return StartScript(R"(exec unshare -mpinuf --kill-child --mount-proc sh -ec '
      mount --bind "$1" /mnt
      mount -t tmpfs none /dev/shm
      case $0 in /tmp/*) ;; *) mount -t tmpfs none /tmp ;; esac
      eval "$2"' "$0" "$@")",
                     {folder, script});
}

class FaultsContainer : public OperatorTest {
 protected:
  // Returns what a worker in one container loads, of what a worker in another has stored.
  Result RoundTrip(const std::string& daemon_prefix, const std::string& worker_prefix) {
    const auto scratch = Must(harness::PrivateDaemon::Create(""));
    const auto daemon = StartContainer(
        scratch->folder(),
        daemon_prefix + " kvdepotd --socket /mnt/kvdepot.sock --host-pool-size 64MiB");
    EXPECT_TRUE(Eventually([&] {
      const auto status = scratch->GetStatus();
      return status.ok() && status->host_pool().ready_bytes() == 64 * kMiB;
    })) << daemon->errors();
    const auto run = [&](const char* role) {
      return Finish(
          *StartContainer(scratch->folder(),
                          fmt::format("{} kvdepot --socket /mnt/kvdepot.sock demo-worker {} {} 256",
                                      worker_prefix, role, NameOf(backend()))));
    };
    Result stored = run("store");
    return stored.code != 0 ? stored : run("load");
  }
};
ON_BOTH_BACK_ENDS(FaultsContainer);

// Failure case 25.
TEST_P(FaultsContainer, ADaemonAndWorkersThatShareOnlyTheSocketFolderStoreAndLoad) {
  SKIP_WITHOUT_NAMESPACES();
  EXPECT_EQ(JsonOf(RoundTrip("exec", ""))["tokens"], 256);
}

TEST_P(FaultsContainer, EqualPidsWorkUnlessCudaIpcForbidsThemAndThenTheErrorHasTheFix) {
  SKIP_WITHOUT_NAMESPACES();
  const Result result = RoundTrip("exec", "exec");
  if (backend() == Backend::kCuda && result.code != 0) {
    EXPECT_THAT(result.errors,
                HasSubstr("whose PID is not 1, as the daemon's is (in containers, share"));
  } else {
    EXPECT_EQ(JsonOf(result)["tokens"], 256);
  }
}

class FaultsMemoryLimit : public OperatorTest {};
ON_THE_HOST(FaultsMemoryLimit);

// Failure case 16. The cgroup's files are stand-ins, in a mount namespace.
TEST_P(FaultsMemoryLimit, APoolAboveTheCgroupsLimitIsRefusedWithBothNumbers) {
  SKIP_WITHOUT_NAMESPACES();
  const auto scratch = Must(harness::PrivateDaemon::Create(""));
  const auto start = [&](const char* pool) {
    return StartContainer(scratch->folder(), fmt::format(R"(
        mount -t tmpfs none /sys/fs/cgroup
        mkdir /sys/fs/cgroup/memory
        echo 536870912 | tee /sys/fs/cgroup/memory.max >/sys/fs/cgroup/memory/memory.limit_in_bytes
        exec kvdepotd --socket /mnt/kvdepot.sock --host-pool-size {})",
                                                         pool));
  };
  const Result refused = Finish(*start("1GiB"));
  EXPECT_THAT(refused, Exits(1, "a host pool of 1 GiB"));
  EXPECT_THAT(refused.errors, HasSubstr("the cgroup's limit of 512 MiB; lower host_pool.size"));
  const auto fitting = start("256MiB");
  EXPECT_TRUE(Eventually([&] { return scratch->GetStatus().ok(); })) << fitting->errors();
}

TEST_P(FaultsMemoryLimit, APoolAboveTheMachinesMemoryIsRefused) {
  const auto scratch = Must(harness::PrivateDaemon::Create(""));
  EXPECT_THAT(RunProgram({"kvdepotd", "--socket", scratch->socket(), "--host-pool-size", "900TiB"}),
              Exits(1, "a host pool of 900 TiB needs"));
}

TEST_P(FaultsMemoryLimit, ResidentMemoryStaysInBudgetHoweverSmallTheObjects) {
  SKIP_UNDER_SANITIZER("its shadow memory is resident too");
  StartDaemon("128MiB");
  Worker large = NewWorker(kLargeModel, 16);
  for (uint64_t prompt = 0; prompt < 24; ++prompt) large.Store(PromptKeys(prompt, 16));
  EXPECT_EQ(Status().host_pool().used_bytes(), 128 * kMiB);
  Worker tiny = NewWorker(kTinyModel, 8192);
  for (uint64_t prompt = 0; prompt < 40; ++prompt) tiny.Store(PromptKeys(prompt, 8192));
  EXPECT_EQ(Holdings().objects(), 65536);
  EXPECT_EQ(tiny.Restore(PromptKeys(39, 8192)), 8192);

  const uint64_t resident = ResidentBytes(daemon().process().pid());
  EXPECT_GT(resident, 128 * kMiB);
  // The pool, 256 bytes for each object, and the program; CUDA's libraries come on top.
  EXPECT_LE(resident, (128 + 16 + 64 + (harness::FindGpu().ok() ? 256 : 0)) * kMiB);
}

}  // namespace
}  // namespace kvdepot::test
