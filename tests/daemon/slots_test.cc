// The rules of slot mappings. LayoutRoundTrip checks their bytes in every layout.

#include "client/harness/attach.h"
#include "tests/support/example_layers.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;

constexpr size_t kSlots = size_t{64} * 16;

class LayoutSlots : public DaemonTest {
 protected:
  const std::vector<Key> keys_ = PromptKeys(1, 8);
};
ON_EVERY_PATH(LayoutSlots);

TEST_P(LayoutSlots, AChunkWithAGapIsNotPublished) {
  StartDaemon();
  Worker worker = NewWorker();
  Ids slots = Shuffled(kSlots, 128, 1);
  slots[5 * 16 + 9] = -7;
  Must(worker.kv().Fill(keys_, slots));
  const Outcome stored = worker.client().Store({.keys = keys_, .addresses = {Slots{slots}}}).Wait();
  EXPECT_EQ(stored.stored_objects, 7);
  EXPECT_EQ(stored.skipped_objects, 1);
  EXPECT_EQ(worker.Restore(keys_), 5);
}

TEST_P(LayoutSlots, ASlotOutOfRangeFailsTheRequestBeforeAnyWrite) {
  StartDaemon();
  Worker worker = NewWorker();
  worker.Store(keys_);
  Must(worker.kv().Poison());
  Ids slots = Shuffled(kSlots, 128, 1);
  slots.back() = kSlots;
  for (const Addresses& addresses :
       {Addresses(Slots{slots}), Addresses(Must(worker.kv().Upload(slots)))}) {
    const Outcome outcome = worker.client().Load({.keys = keys_, .addresses = {addresses}}).Wait();
    EXPECT_THAT(outcome.status, FailsWith(kOutOfRange, "slots[127] is 1024"));
    EXPECT_EQ(outcome.unfilled_chunks.size(), 8);
    EXPECT_THAT(
        worker.client().Store({.keys = PromptKeys(2, 8), .addresses = {addresses}}).Wait().status,
        FailsWith(kOutOfRange, "slots[127]"));
  }
  EXPECT_OK(worker.VerifyUntouched());
  EXPECT_EQ(Holdings().objects(), 8);
}

TEST_P(LayoutSlots, ABufferIsReadAfterTheOrderingPointAndThenFreed) {
  StartDaemon();
  Worker worker = NewWorker();
  worker.Store(keys_);
  Must(worker.kv().Poison());
  const SlotBuffer buffer = Must(worker.kv().Upload(Ids(128, INT64_MAX)));
  const ClientOptions options = worker.kv().Options();
  const auto place = Must(Must(client::Registration::Create(options)).Locate(buffer.slots, 1024));

  RawClient raw(socket(), options);
  Must(raw.Attach());
  v1::Transfer transfer = raw.TransferOf(keys_, {});
  transfer.mutable_addresses(0)->mutable_slot_buffer()->set_region(place.region);
  transfer.mutable_addresses(0)->mutable_slot_buffer()->set_offset(place.offset);
  raw.HoldBack(transfer);
  auto load = InBackground([&] { return raw.Load(transfer); });
  ASSERT_TRUE(BecomesPending(1));
  const auto is_free = [&] {
    return raw.EntryOf(transfer).SlotsWereRead(transfer.control().serial());
  };
  EXPECT_FALSE(is_free());

  const Ids slots = Shuffled(kSlots, 128, 1);
  Must(worker.kv().Upload(slots));
  raw.Signal(transfer);
  ASSERT_TRUE(Eventually(is_free));
  Must(worker.kv().Upload(Ids(128, INT64_MAX)));
  EXPECT_FALSE(Must(load.get()).has_failure());
  EXPECT_OK(worker.kv().Verify(keys_, slots));
}

TEST_P(LayoutSlots, TheClientTellsWhenItsBufferIsFree) {
  StartDaemon();
  Worker worker = NewWorker();
  worker.Store(keys_);
  Must(worker.kv().Poison());
  const Ids slots = Shuffled(kSlots, 128, 1);
  const SlotBuffer buffer = Must(worker.kv().Upload(slots));
  FreezeDaemon();
  const Operation load = worker.client().Load({.keys = keys_, .addresses = {buffer}});
  EXPECT_FALSE(load.slot_buffers_free());
  ThawDaemon();
  ASSERT_TRUE(Eventually([&] { return load.slot_buffers_free(); }));
  Must(worker.kv().Upload(Ids(128, INT64_MAX)));
  EXPECT_OK(load.Wait().status);
  EXPECT_OK(worker.kv().Verify(keys_, slots));
}

TEST_P(LayoutSlots, SlotsMayNotCutWhatALayerKeepsAsOne) {
  StartDaemon();
  const auto memory = Must(harness::WorkerMemory::Create(backend(), kExampleLayerBytes));
  ClientOptions options{.name_space = {"compressed", "1"},
                        .layout = LayoutOf({KeyOnlyLayer(8)}, {}, memory->bytes().data())};
  memory->AddTo(options);
  const auto client = Must(harness::Attach(options, socket()));
  const Ids shifted = Range(4, 128);
  EXPECT_THAT(
      client->Store({.keys = PromptKeys(1, 1), .addresses = {Slots{shifted}}}).Wait().status,
      FailsWith(kInvalidArgument, "slots cut into 8 tokens"));
}

}  // namespace
}  // namespace kvdepot::test
