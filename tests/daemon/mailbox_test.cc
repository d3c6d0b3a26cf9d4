// Requests that are posted in shared memory ahead of their calls.

#include "common/mailbox.h"

#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

class FaultsMailbox : public DaemonTest {
 protected:
  void Attach(RawClient& raw) {
    Must(raw.Attach([this](auto& request, auto& channel) {
      request.mutable_mailbox()->set_descriptor_index(Must(channel.AddCopy(memory_.descriptor())));
    }));
  }

  // Leaves the daemon asleep.
  void Put(uint32_t content, const std::string& request) {
    request.copy(mailbox().request.data(), request.size());
    mailbox().bytes = request.size();
    mailbox().content = content;
  }

  v1::Transfer PutStore(RawClient& raw, uint64_t prompt) {
    v1::StoreRequest request;
    *request.mutable_transfer() = raw.TransferOf(PromptKeys(prompt, 8), Range(0, 8));
    raw.HoldBack(*request.mutable_transfer());
    raw.Signal(request.transfer());
    Put(Mailbox::kStoreRequest, request.SerializeAsString());
    return request.transfer();
  }

  Mailbox& mailbox() { return *reinterpret_cast<Mailbox*>(memory_.bytes().data()); }

 private:
  const SharedMemory memory_ = Must(SharedMemory::Create(sizeof(Mailbox)));
};
ON_BOTH_BACK_ENDS(FaultsMailbox);

TEST_P(FaultsMailbox, APostedTransferRunsOnceWhetherItsCallComesEarlyLateOrTooLate) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 8);
  RawClient raw(socket(), worker.kv().Options());
  Attach(raw);
  const auto await_receipt = [&](const v1::Transfer& transfer) {
    mailbox().Wake();
    ControlEntry& entry = raw.EntryOf(transfer);
    ASSERT_TRUE(
        Eventually([&] { return entry.ReceiptOf(transfer.control().serial()).has_value(); }));
    entry.Revoke(transfer.control().serial());
  };

  // A second run would find the objects present.
  EXPECT_EQ(Must(raw.Store(PutStore(raw, 1))).stored_objects(), 8);
  EXPECT_EQ(mailbox().content, Mailbox::kEmpty);

  const v1::Transfer superseded = PutStore(raw, 2);
  await_receipt(superseded);
  const v1::Transfer last = PutStore(raw, 3);
  await_receipt(last);
  EXPECT_THAT(raw.Store(superseded), FailsWith(StatusCode::kCancelled, "revoked"));
  EXPECT_EQ(Must(raw.Store(last)).stored_objects(), 8);
  EXPECT_EQ(Holdings().objects(), 24);
  EXPECT_EQ(Status().counters().failed_transfers(), 0);
}

TEST_P(FaultsMailbox, RubbishIsThrownAway) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 8);
  RawClient raw(socket(), worker.kv().Options());
  Attach(raw);
  harness::FillWithNoise(std::as_writable_bytes(std::span(mailbox().request)), 1);
  for (const uint32_t content : {1, 2, 99}) {
    mailbox().bytes = UINT32_MAX;
    mailbox().content = content;
    mailbox().Wake();
    ASSERT_TRUE(Eventually([&] { return mailbox().content == Mailbox::kEmpty; }));
  }
  EXPECT_EQ(Must(raw.Store(PutStore(raw, 1))).stored_objects(), 8);
}

}  // namespace
}  // namespace kvdepot::test
