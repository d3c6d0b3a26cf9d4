// A GPU that the daemon cannot use: one that is hidden from it, or a context that has failed.

#include <sysexits.h>

#include <csignal>

#include "common/cuda.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs before the first worker.
class FaultsGpuLoss : public DaemonTest {
 protected:
  void StartDaemonWith(const char* variable, const std::string& value) {
    const char* const found = getenv(variable);
    const auto before = found != nullptr ? std::optional<std::string>(found) : std::nullopt;
    setenv(variable, value.c_str(), 1);
    StartDaemon();
    before ? setenv(variable, before->c_str(), 1) : unsetenv(variable);
  }

  // `use` is the first to need the GPU after a kernel of the daemon's has trapped.
  void ExpectAnExitAfter(const std::function<absl::Status(Worker&)>& use) {
    StartDaemonWith("LD_PRELOAD", harness::ProgramPath("kvdepot-trap.so"));
    Worker worker = NewWorker();
    worker.Store(keys_);
    RawClient raw(socket(), worker.kv().Options());
    Must(raw.Attach());
    v1::Transfer held = raw.TransferOf(keys_, blocks_);
    raw.HoldBack(held);
    auto pending = InBackground([&] { return raw.Load(held); });
    ASSERT_TRUE(BecomesPending(1));
    absl::SleepFor(absl::Milliseconds(200));  // Until the daemon no longer probes the GPU.

    harness::Process& process = daemon().process();
    process.Signal(SIGUSR1);
    ASSERT_TRUE(Eventually(
        [&] { return process.errors().find("trapped: cudaError") != std::string::npos; }));
    EXPECT_FALSE(use(worker).ok());
    EXPECT_EQ(process.Wait(absl::Seconds(20)), EX_SOFTWARE);
    EXPECT_THAT(process.errors(), testing::HasSubstr("exiting after a fatal CUDA error"));
    EXPECT_THAT(pending.get(), FailsWith(StatusCode::kUnavailable, ""));

    Must(daemon().Start());
    ASSERT_TRUE(Eventually([&] { return worker.client().Lookup(keys_).get().status.ok(); }));
    worker.Store(keys_);
    EXPECT_EQ(worker.Restore(keys_), keys_.size());
  }

  const std::vector<Key> keys_ = PromptKeys(1, 8);
  const Ids blocks_ = Range(0, 8);
};
// NOLINTEND(concurrency-mt-unsafe)
ON_A_GPU(FaultsGpuLoss);

TEST_P(FaultsGpuLoss, AFatalErrorEndsTheDaemonAtItsNextCopy) {
  ExpectAnExitAfter([&](Worker& worker) {
    return worker.client().Load({.keys = keys_, .addresses = {Blocks{blocks_}}}).Wait().status;
  });
}

TEST_P(FaultsGpuLoss, AFatalErrorEndsTheDaemonAtItsNextSlotBuffer) {
  ExpectAnExitAfter([&](Worker& worker) {
    const SlotBuffer slots = Must(worker.kv().Upload(worker.kv().SlotsOf(blocks_)));
    return worker.client().Store({.keys = PromptKeys(2, 8), .addresses = {slots}}).Wait().status;
  });
}

TEST_P(FaultsGpuLoss, AFatalErrorEndsTheDaemonAtItsNextAttachment) {
  ExpectAnExitAfter([&](Worker& /*worker*/) {
    Worker another(backend(), kLargeModel, 8);
    return RawClient(socket(), another.kv().Options()).Attach().status();
  });
}

// Failure case 25.
TEST_P(FaultsGpuLoss, AHiddenGpuIsNamedWithTheFix) {
  StartDaemonWith("CUDA_VISIBLE_DEVICES", "");
  Worker worker(backend(), kSmallModel, 8);
  const absl::Status status = RawClient(socket(), worker.kv().Options()).Attach().status();
  EXPECT_THAT(status, FailsWith(StatusCode::kFailedPrecondition, Must(cuda::UuidOf(0))));
  EXPECT_THAT(MessageOf(status), testing::HasSubstr("check its CUDA_VISIBLE_DEVICES"));
}

}  // namespace
}  // namespace kvdepot::test
