// Workers and daemons that idle, come late, freeze, die and come back.

#include <fcntl.h>

#include <csignal>

#include "tests/support/child_worker.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;
using std::chrono::milliseconds;
using std::chrono::seconds;

class FaultsLiveness : public DaemonTest {
 protected:
  // Failure case 11: a dead worker's leases and mappings go within two seconds.
  void KillAndExpectItGone(harness::Process& child) {
    child.Signal(SIGKILL);
    child.Wait(absl::InfiniteDuration());
    EXPECT_TRUE(Eventually(
        [&] {
          const v1::Holdings now = Holdings();
          return now.workers() + now.mapped_bytes() + now.leases() + now.in_use_objects() == 0;
        },
        absl::Seconds(2)));
  }
};
ON_BOTH_BACK_ENDS(FaultsLiveness);

// Failure case 8.
TEST_P(FaultsLiveness, AnIdleWorkerStaysAttached) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 64);
  RawClient raw(socket(), worker.kv().Options());  // It would not attach again by itself.
  Must(raw.Attach());
  absl::SleepFor(11 * absl::Milliseconds(250));
  EXPECT_EQ(Must(raw.Store(raw.TransferOf(PromptKeys(1, 2), {0, 1}))).stored_objects(), 2);

  v1::LookupRequest stranger;
  stranger.set_attachment(std::string(16, 'x'));
  EXPECT_THAT(raw.Call(&v1::Cache::Stub::Lookup, stranger), FailsWith(kNotFound, "attach again"));
}

// Failure case 9.
TEST_P(FaultsLiveness, AClientAttachesAgainAfterARestartAndOldLeasesAreRefused) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  worker.Store(keys);
  const uint64_t old_lease = worker.client().Lookup(keys).get().lease;
  const std::string old_boot = Status().boot_id();

  Must(daemon().Start());
  EXPECT_NE(Status().boot_id(), old_boot);
  ASSERT_TRUE(Eventually([&] { return worker.client().Lookup(keys).get().status.ok(); }));
  EXPECT_EQ(worker.Store(keys).stored_objects, 8);
  EXPECT_NE(worker.client().Lookup(keys).get().lease, 0);  // The new daemon's first.

  const Ids blocks = Range(0, 8);
  EXPECT_THAT(worker.client()
                  .Load({.keys = keys, .addresses = {Blocks{blocks}}, .lease = old_lease})
                  .Wait()
                  .status,
              FailsWith(kNotFound, "lease"));
  EXPECT_EQ(worker.Restore(keys), 8);
}

// Failure case 10.
TEST_P(FaultsLiveness, AnAbsentLateOrFrozenDaemonIsAMiss) {
  PrepareDaemon();
  Worker worker(backend(), kSmallModel, 64);
  ClientOptions options = worker.kv().Options();
  options.socket = socket();
  const std::vector<Key> keys = PromptKeys(1, 8);
  const Ids blocks = Range(0, 8);
  const auto expect_misses_at_once = [&](Client& client) {
    std::future<Hit> hit = client.Lookup(keys);
    ASSERT_EQ(hit.wait_for(seconds(0)), std::future_status::ready);
    EXPECT_EQ(hit.get().chunks, 0);
    const Operation load = client.Load({.keys = keys, .addresses = {Blocks{blocks}}});
    ASSERT_TRUE(load.done());
    EXPECT_EQ(load.Wait().unfilled_chunks.size(), 8);
    const Operation store = client.Store({.keys = keys, .addresses = {Blocks{blocks}}});
    ASSERT_TRUE(store.done());
    EXPECT_FALSE(store.Wait().status.ok());
  };

  const auto early = Must(Client::Create(options));
  EXPECT_THAT(early->WaitUntilAttached(milliseconds(200)), FailsWith(kUnavailable, socket()));
  expect_misses_at_once(*early);
  Must(daemon().Start());
  ASSERT_OK(early->WaitUntilAttached(seconds(30)));
  ASSERT_OK(early->Store({.keys = keys, .addresses = {Blocks{blocks}}}).Wait().status);

  FreezeDaemon();
  EXPECT_THAT(early->Lookup(keys).get().status, FailsWith(kDeadlineExceeded, ""));
  expect_misses_at_once(*early);
  const auto late = Must(Client::Create(options));
  EXPECT_FALSE(late->WaitUntilAttached(milliseconds(100)).ok());
  expect_misses_at_once(*late);
  Must(Client::Create(options)).reset();  // Leaving does not hang either.

  ThawDaemon();
  EXPECT_TRUE(Eventually([&] { return early->Lookup(keys).get().chunks == 8; }));
  EXPECT_TRUE(Eventually([&] { return late->Lookup(keys).get().chunks == 8; }));
}

// Failure case 11.
TEST_P(FaultsLiveness, AWorkerKilledIdleIsLetGoEvenIfItsChildLives) {
  StartDaemon();
  for (const char* mode : {"idle", "forked"}) {
    const auto child = StartChildWorker(backend(), socket(), mode);
    EXPECT_GE(Holdings().mapped_bytes(), kChildBlocks * kLargeModel.block_bytes());
    EXPECT_EQ(Holdings().leases(), 1);
    KillAndExpectItGone(*child);
  }
  EXPECT_EQ(NewWorker(kLargeModel, 8).Restore(PromptKeys(0, 8)), 8);
}

// Failure case 11.
TEST_P(FaultsLiveness, AWorkerKilledMidCopyLeavesOnlyWholeObjects) {
  StartDaemon("512MiB");
  const auto child = StartChildWorker(backend(), socket(), "storing");
  // Freezing the daemon holds a store in the middle, however fast the machine is.
  uint64_t stored = 0;
  for (const absl::Time end = absl::Now() + absl::Seconds(60); stored % kChildBlocks == 0;) {
    ASSERT_LT(absl::Now(), end);
    const v1::GetStatusResponse status = Status();
    stored = status.holdings().objects() + status.counters().evicted_objects() - 8;
  }
  FreezeDaemon();
  child->Signal(SIGKILL);
  child->Wait(absl::InfiniteDuration());
  ThawDaemon();
  KillAndExpectItGone(*child);

  EXPECT_EQ(Status().host_pool().used_bytes(), Holdings().objects() * kLargeModel.block_bytes());
  Worker reader = NewWorker(kLargeModel, kChildBlocks);
  EXPECT_EQ(reader.Restore(PromptKeys(0, 8)), 8);
  EXPECT_GE(reader.Restore(PromptKeys(stored / kChildBlocks + 1, kChildBlocks)),
            stored % kChildBlocks);
}

// Failure case 27.
TEST_P(FaultsLiveness, SharedMemoryCannotBeShrunkOrClosedUnderTheDaemon) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 64);
  const ClientOptions options = worker.kv().Options();
  RawClient raw(socket(), options);
  std::vector<SharedMemory> shared = options.host_memory;
  shared.push_back(Must(SharedMemory::Create(4096)));
  Must(raw.Attach([&](auto& request, auto& channel) {
    request.mutable_control_block()->set_descriptor_index(
        Must(channel.AddCopy(shared.back().descriptor())));
  }));
  reinterpret_cast<ControlEntry*>(shared.back().bytes().data())->Open(1);

  for (const SharedMemory& memory : shared) {
    EXPECT_NE(ftruncate(memory.descriptor(), 0), 0);
  }
  for (const SharedMemory& memory : options.host_memory) {
    EXPECT_EQ(fallocate(memory.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                        static_cast<off_t>(memory.bytes().size())),
              0);
  }
  shared.clear();  // Unmaps and closes the control block.

  v1::Transfer transfer = raw.TransferOf(PromptKeys(1, 64), Range(0, 64));
  transfer.mutable_control()->set_serial(1);
  EXPECT_EQ(Must(raw.Store(transfer)).stored_objects(), 64);
  EXPECT_FALSE(Must(raw.Load(transfer)).has_failure());
}

}  // namespace
}  // namespace kvdepot::test
