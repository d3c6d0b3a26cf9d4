// Transfers that fail, stall, or are given up.

#include <csignal>

#include "common/limits.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;
using std::chrono::milliseconds;
using testing::ElementsAre;

class FaultsTransfer : public DaemonTest {
 protected:
  // Freezes the daemon while it has claimed some chunks of a load and has others yet to start, and
  // cancels the load. Returns it, with the chunks in doubt.
  std::pair<Operation, ChunkRange> GiveUpMidLoad(Worker& worker, std::span<const Key> keys) {
    const Ids blocks = Range(0, keys.size());
    for (int attempt = 0; attempt < 50; ++attempt) {
      Must(worker.kv().Poison());
      const Operation load = worker.client().Load({.keys = keys, .addresses = {Blocks{blocks}}});
      std::array<std::byte, 8> poison{};
      poison.fill(std::byte{0xA5});
      for (auto first = poison; first == poison && !load.done();) {
        Must(worker.kv().memory().Read(0, first));
      }
      FreezeDaemon();
      const ChunkRange doubt = load.Cancel();
      if (!doubt.empty() && doubt.end < keys.size()) return {load, doubt};
      ThawDaemon();
      load.Wait();
    }
    throw std::runtime_error("the daemon was never caught in the middle of the load");
  }
};
ON_BOTH_BACK_ENDS(FaultsTransfer);

// Failure case 1.
TEST_P(FaultsTransfer, ALoadNamesExactlyTheChunksItDidNotFill) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  const Ids with_gap = {0, 1, 2, 3, 4, -1, 6, 7};
  Must(worker.Fill(keys, with_gap));
  EXPECT_EQ(
      worker.client().Store({.keys = keys, .addresses = {Blocks{with_gap}}}).Wait().skipped_objects,
      1);

  Must(worker.kv().Poison());
  const Ids blocks = Range(20, 8);
  const Outcome outcome =
      worker.client().Load({.keys = keys, .addresses = {Blocks{blocks}}}).Wait();
  EXPECT_THAT(outcome.status, FailsWith(kNotFound, "chunk 5"));
  EXPECT_THAT(outcome.unfilled_chunks, ElementsAre(5));
  EXPECT_OK(worker.Verify(keys, {20, 21, 22, 23, 24, -1, 26, 27}));
  EXPECT_EQ(Status().counters().failed_transfers(), 1);
}

// Failure case 1, for a load that stops part-way.
TEST_P(FaultsTransfer, ALoadPastItsTimeoutKeepsWhatItFilled) {
  StartDaemon("512MiB");
  Worker worker = NewWorker(kLargeModel, 512);
  const std::vector<Key> keys = PromptKeys(1, 512);
  worker.Store(keys);
  Must(worker.kv().Poison());
  Ids blocks = Range(0, 512);
  const Outcome outcome =
      worker.client()
          .Load({.keys = keys, .addresses = {Blocks{blocks}}, .timeout = milliseconds(2)})
          .Wait();
  EXPECT_THAT(outcome.status, FailsWith(kDeadlineExceeded, "timeout"));
  for (const uint32_t chunk : outcome.unfilled_chunks) blocks[chunk] = -1;
  EXPECT_OK(worker.Verify(keys, blocks));
}

// Failure case 4.
TEST_P(FaultsTransfer, ALoadStalledPastItsLeaseSurvivesAFlood) {
  StartDaemon("1MiB", "lease_time: 500ms");
  Worker flooder = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 16);
  flooder.Store(keys);

  Worker reader(backend(), kSmallModel, 64);
  RawClient raw(socket(), reader.kv().Options());
  Must(raw.Attach());
  const uint64_t unused_lease = Must(raw.Lookup(keys)).lease();
  v1::Transfer transfer = raw.TransferOf(keys, Range(5, 16));
  raw.HoldBack(transfer);
  auto load = InBackground([&] { return raw.Load(transfer, Must(raw.Lookup(keys)).lease()); });
  ASSERT_TRUE(BecomesPending(1));
  ASSERT_TRUE(Eventually([&] { return Holdings().leases() == 0; }));

  for (uint64_t prompt = 2; prompt < 10; ++prompt) flooder.Store(PromptKeys(prompt, 60));
  EXPECT_GT(Status().counters().evicted_objects(), 64);
  EXPECT_THAT(raw.Load(raw.TransferOf(keys, Range(40, 16)), unused_lease),
              FailsWith(kNotFound, "expired"));
  EXPECT_OK(reader.VerifyUntouched());

  raw.Signal(transfer);
  EXPECT_FALSE(Must(load.get()).has_failure());
  EXPECT_OK(reader.Verify(keys, Range(5, 16)));
}

// Failure case 7.
TEST_P(FaultsTransfer, AFrozenWriterBlocksNobodyAndCannotOverwrite) {
  StartDaemon();
  Worker other = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  other.Store(std::span(keys).first(3));

  Worker frozen(backend(), kSmallModel, 64);  // Its blocks hold poison.
  RawClient raw(socket(), frozen.kv().Options());
  Must(raw.Attach());
  v1::Transfer transfer = raw.TransferOf(keys, Range(0, 8));
  raw.HoldBack(transfer);
  auto store = InBackground([&] { return raw.Store(transfer); });
  ASSERT_TRUE(BecomesPending(1));

  EXPECT_EQ(other.Restore(keys), 3);
  EXPECT_EQ(other.Store(keys).stored_objects, 5);
  raw.Signal(transfer);
  EXPECT_EQ(Must(store.get()).stored_objects(), 0);
  EXPECT_EQ(other.Restore(keys), 8);
}

// Failure case 7, for a worker that gives up when the daemon has reserved room and is copying.
TEST_P(FaultsTransfer, AStoreCancelledMidCopyPublishesNothingOverwritten) {
  StartDaemon("320MiB");
  Worker worker = NewWorker(kLargeModel, 256);
  const Ids blocks = Range(0, 256);
  bool caught = false;
  for (uint64_t prompt = 0; prompt < 50 && !caught; ++prompt) {
    const std::vector<Key> keys = PromptKeys(prompt, 256);
    Must(worker.Fill(keys, blocks));
    const Operation store = worker.client().Store({.keys = keys, .addresses = {Blocks{blocks}}});
    while (!store.done() && worker.HitChunks(std::span(keys).first(1)) == 0) {
    }
    FreezeDaemon();
    EXPECT_TRUE(store.Cancel().empty());
    EXPECT_TRUE(store.done());
    Must(worker.kv().Poison());
    ThawDaemon();
    ASSERT_TRUE(BecomesPending(0));
    const uint32_t published = worker.Restore(keys);
    caught = published < keys.size();
    EXPECT_EQ(worker.Store(keys).stored_objects, keys.size() - published);
    EXPECT_EQ(worker.Restore(keys), keys.size());
  }
  EXPECT_TRUE(caught);
}

// Failure case 34.
TEST_P(FaultsTransfer, BlocksFreedWhileTheDaemonIsFrozenStayUntouched) {
  StartDaemon("512MiB");
  Worker worker = NewWorker(kLargeModel, 512);
  const std::vector<Key> keys = PromptKeys(1, 512);
  worker.Store(keys);
  const auto [load, doubt] = GiveUpMidLoad(worker, keys);
  EXPECT_FALSE(load.WaitFor(milliseconds(50)));

  // Poison stands for the freed blocks' new use. Those in doubt get what the daemon may yet write.
  Ids in_doubt(keys.size(), -1);
  for (uint32_t chunk = doubt.first; chunk < doubt.end; ++chunk) in_doubt[chunk] = chunk;
  Must(worker.Fill(keys, in_doubt));
  ThawDaemon();
  EXPECT_THAT(load.Wait().status, FailsWith(kCancelled, ""));
  EXPECT_EQ(load.Wait().unfilled_chunks.size(), keys.size());
  ASSERT_TRUE(BecomesPending(0));
  EXPECT_OK(worker.Verify(keys, in_doubt));
}

TEST_P(FaultsTransfer, DoubtEndsWhenTheFrozenDaemonExits) {
  StartDaemon("512MiB");
  Worker worker = NewWorker(kLargeModel, 512);
  const std::vector<Key> keys = PromptKeys(1, 512);
  worker.Store(keys);
  const Operation load = GiveUpMidLoad(worker, keys).first;
  EXPECT_FALSE(load.done());
  daemon().process().Signal(SIGKILL);
  EXPECT_TRUE(load.WaitFor(std::chrono::seconds(20)));
  Must(worker.kv().Poison());
  Must(daemon().Start());
  EXPECT_OK(worker.VerifyUntouched());
}

TEST_P(FaultsTransfer, ALoadThatAFrozenDaemonNeverSawEndsAtItsTimeout) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  const Ids blocks = Range(0, 8);
  worker.Store(keys);
  Must(worker.kv().Poison());
  FreezeDaemon();
  const Outcome outcome =
      worker.client()
          .Load({.keys = keys, .addresses = {Blocks{blocks}}, .timeout = milliseconds(100)})
          .Wait();
  EXPECT_THAT(outcome.status, FailsWith(kDeadlineExceeded, ""));
  EXPECT_EQ(outcome.unfilled_chunks.size(), 8);
  ThawDaemon();
  EXPECT_EQ(worker.HitChunks(keys), 8);  // It follows the load on the connection.
  ASSERT_TRUE(BecomesPending(0));
  EXPECT_OK(worker.VerifyUntouched());
}

// Failure case 35.
TEST_P(FaultsTransfer, AnOrderingPointThatNeverPassesDelaysNobodyElse) {
  StartDaemon();
  Worker other = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 8);
  other.Store(keys);

  Worker stuck(backend(), kSmallModel, 64);
  RawClient raw(socket(), stuck.kv().Options());
  Must(raw.Attach());
  v1::Transfer patient = raw.TransferOf(keys, Range(0, 8));
  v1::Transfer brief = raw.TransferOf(PromptKeys(2, 8), Range(0, 8));
  brief.set_timeout_ms(200);
  raw.HoldBack(patient);
  raw.HoldBack(brief);
  auto load = InBackground([&] { return raw.Load(patient); });
  ASSERT_TRUE(BecomesPending(1));

  EXPECT_THAT(raw.Store(brief), FailsWith(kDeadlineExceeded, "ordering point"));
  EXPECT_EQ(other.Store(PromptKeys(3, 8)).stored_objects, 8);
  EXPECT_EQ(other.Restore(keys), 8);
  EXPECT_EQ(other.HitChunks(PromptKeys(2, 8)), 0);

  raw.EntryOf(patient).Revoke(patient.control().serial());
  EXPECT_THAT(load.get(), FailsWith(kCancelled, "revoked"));
  EXPECT_OK(stuck.VerifyUntouched());
}

TEST_P(FaultsTransfer, PastTheLimitOfPendingTransfersStoresAreShedAndCounted) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 64);
  RawClient raw(socket(), worker.kv().Options());
  Must(raw.Attach());
  const std::vector<Key> keys = PromptKeys(1, 3);
  v1::Transfer held = raw.TransferOf(keys, Range(0, 3));
  raw.HoldBack(held);
  std::vector<std::future<absl::StatusOr<v1::StoreResponse>>> stores(limits::kPendingTransfers);
  for (auto& store : stores) store = InBackground([&] { return raw.Store(held); });
  ASSERT_TRUE(BecomesPending(limits::kPendingTransfers));

  EXPECT_EQ(Must(raw.Store(held)).shed_objects(), 3);
  EXPECT_EQ(Status().counters().shed_objects(), 3);
  EXPECT_EQ(Must(raw.Load(raw.TransferOf(keys, Range(8, 3)))).failure().code(), grpc::NOT_FOUND);

  raw.Signal(held);
  uint32_t stored = 0;
  for (auto& store : stores) stored += Must(store.get()).stored_objects();
  EXPECT_EQ(stored, 3);
}

// Failure case 48.
TEST_P(FaultsTransfer, AStoreForEachOf1024RequestsIsKeptAndALoadStillRuns) {
  constexpr size_t kRequests = 1024;
  StartDaemon("64MiB");
  Worker worker = NewWorker();
  const std::vector<Key> cached = PromptKeys(1, 3);
  worker.Store(cached);
  const Hit hit = worker.client().Lookup(cached).get();
  Must(worker.kv().Poison());

  FreezeDaemon();  // So that all arrive at once.
  const Ids source = {20};
  std::vector<Operation> stores;
  stores.reserve(kRequests);
  for (size_t i = 0; i < kRequests; ++i) {
    stores.push_back(
        worker.client().Store({.keys = PromptKeys(2 + i, 1), .addresses = {Blocks{source}}}));
  }
  const Ids target = Range(4, 3);
  const Operation load =
      worker.client().Load({.keys = cached, .addresses = {Blocks{target}}, .lease = hit.lease});
  ThawDaemon();

  EXPECT_OK(load.Wait().status);
  EXPECT_OK(worker.Verify(cached, target));
  for (const Operation& store : stores) ASSERT_EQ(store.Wait().stored_objects, 1);
  EXPECT_EQ(Status().counters().shed_objects(), 0);
}

TEST_P(FaultsTransfer, AStoppingDaemonAnswersWhatIsPending) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 64);
  RawClient raw(socket(), worker.kv().Options());
  Must(raw.Attach());
  v1::Transfer held = raw.TransferOf(PromptKeys(1, 3), Range(0, 3));
  raw.HoldBack(held);
  auto store = InBackground([&] { return raw.Store(held); });
  ASSERT_TRUE(BecomesPending(1));
  daemon().process().Signal(SIGTERM);
  EXPECT_THAT(store.get(), FailsWith(kAborted, "attachment has ended"));
  EXPECT_EQ(daemon().process().Wait(absl::Seconds(20)), 0);
}

}  // namespace
}  // namespace kvdepot::test
