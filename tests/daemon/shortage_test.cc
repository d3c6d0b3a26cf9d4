// Failure case 52: whichever limit stops the stores, the log and the status name it.

#include "tests/support/operator_test.h"

namespace kvdepot::test {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;

class FaultsShortage : public OperatorTest {
 protected:
  // Fills 32 objects, lets `hold` keep them all, and expects the next store to name `limit`.
  void ExpectWarning(const std::string& limit, const std::function<void(Worker&)>& hold) {
    Worker worker = NewWorkerOf("chat", "pretend", kSmallModel, 32);
    worker.Store(PromptKeys(1, 32));
    EXPECT_THAT(Status().warnings(), IsEmpty());
    hold(worker);
    EXPECT_EQ(worker.Store(PromptKeys(2, 4)).shed_objects, 4);
    const std::string warning = "stores of tenant \"chat\" are being shed: " + limit + " is full";
    EXPECT_THAT(Status().warnings(), Contains(HasSubstr(warning)));
    EXPECT_THAT(daemon().process().errors(), HasSubstr(warning));
  }

  void PinAll() { EXPECT_EQ(Cli({"pin", "--tenant", "chat"}).code, 0); }
};
ON_THE_HOST(FaultsShortage);

TEST_P(FaultsShortage, AnIndexFullOfPinnedObjects) {
  StartDaemon("16MiB", "host_pool.max_objects: 32");
  ExpectWarning("the index", [this](Worker&) { PinAll(); });
}

TEST_P(FaultsShortage, AQuotaFullOfPinnedObjects) {
  StartDaemon("16MiB", "tenants: {chat: {quota: 512KiB}}");
  ExpectWarning("its quota", [this](Worker&) { PinAll(); });
}

TEST_P(FaultsShortage, APoolFullOfLeasedObjects) {
  StartDaemon("1MiB");
  ExpectWarning("the host pool", [](Worker& worker) {
    worker.Store(PromptKeys(3, 32));
    for (const int seed : {1, 3}) {
      EXPECT_EQ(worker.client().Lookup(PromptKeys(seed, 32)).get().chunks, 32);
    }
  });
}

TEST_P(FaultsShortage, AnUnpinEvictsWhatTheQuotaDoesNotAllow) {
  StartDaemon();
  NewWorkerOf("chat").Store(PromptKeys(1, 32));
  PinAll();
  EXPECT_EQ(Cli({"quota", "chat", "128KiB"}).code, 0);
  EXPECT_EQ(Holdings().objects(), 32);
  EXPECT_EQ(Cli({"unpin", "--tenant", "chat"}).code, 0);
  EXPECT_EQ(Holdings().objects(), 8);
}

}  // namespace
}  // namespace kvdepot::test
