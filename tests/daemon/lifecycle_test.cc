// Starting and stopping the daemon, and its standard services.

#include <grpcpp/generic/generic_stub.h>
#include <sys/mman.h>

#include <csignal>

#include "client/cpp/channel.h"
#include "common/limits.h"
#include "tests/support/daemon_test.h"
#include "tests/support/programs.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;

// Sends one encoded message to any method, and returns the first answer; empty if there is none.
std::string CallRaw(const std::string& socket, const std::string& method,
                    const std::string& request) {
  grpc::GenericStub stub(client::OpenChannel(socket));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(20));
  grpc::CompletionQueue queue;
  const grpc::Slice slice(request);
  const auto call = stub.PrepareUnaryCall(&context, method, grpc::ByteBuffer(&slice, 1), &queue);
  grpc::ByteBuffer response;
  grpc::Status status;
  void* tag = nullptr;
  bool ok = false;
  call->StartCall();
  call->Finish(&response, &status, &status);
  queue.Next(&tag, &ok);
  grpc::Slice whole;
  if (!status.ok() || !response.DumpToSingleSlice(&whole).ok()) return "";
  return {whole.begin(), whole.end()};
}

bool IsHealthy(const std::string& socket) {
  return CallRaw(socket, "/grpc.health.v1.Health/Check", "") == "\x08\x01";  // status: SERVING
}

class FaultsLifecycle : public DaemonTest {};
ON_BOTH_BACK_ENDS(FaultsLifecycle);

TEST_P(FaultsLifecycle, HealthAndReflectionAreServedToTheOwnerOnly) {
  StartDaemon();
  EXPECT_TRUE(IsHealthy(socket()));
  const auto services = [](const std::string& at) {  // list_services: "*"
    return CallRaw(at, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                   "\x3a\x01*");
  };
  EXPECT_THAT(services(socket()), HasSubstr("kvdepot.v1.Cache"));
  EXPECT_THAT(services(socket() + ".admin"), HasSubstr("kvdepot.v1.Admin"));

  const auto readiness = [this] {
    return CallRaw(socket(), "/grpc.health.v1.Health/Check", "\x0a\x10kvdepot.v1.Cache");
  };
  EXPECT_EQ(readiness(), "\x08\x01");
  EXPECT_EQ(RunProgram({"kvdepot", "--socket", socket(), "drain"}).code, 0);
  EXPECT_EQ(readiness(), "\x08\x02");  // NOT_SERVING
  EXPECT_TRUE(IsHealthy(socket()));

  using std::filesystem::perms;
  for (const std::string& path : {socket(), socket() + ".fd", socket() + ".admin"}) {
    EXPECT_EQ(std::filesystem::status(path).permissions() & ~perms::owner_all, perms::none);
  }
}

// Failure case 13.
TEST_P(FaultsLifecycle, TwentyKillsLeaveNothingInTheWayAndASecondDaemonIsRefused) {
  StartDaemon();
  Worker worker = NewWorker();
  for (int kill = 0; kill < 20; ++kill) {
    ASSERT_OK(daemon().Launch());
    ASSERT_TRUE(Eventually([&] { return IsHealthy(socket()); }));
  }
  Must(daemon().Start());
  const auto second =
      Must(harness::Process::Start({harness::ProgramPath("kvdepotd"), "--socket", socket()}));
  EXPECT_EQ(second->Wait(absl::Seconds(20)), 1);
  EXPECT_THAT(second->errors(), HasSubstr("another kvdepotd is serving"));

  const std::vector<Key> keys = PromptKeys(1, 8);
  ASSERT_TRUE(Eventually([&] { return worker.client().Lookup(keys).get().status.ok(); }));
  worker.Store(keys);
  EXPECT_EQ(worker.Restore(keys), 8);
}

// Failure case 53. The first daemon is frozen, so that the second starts before it has noticed.
TEST_P(FaultsLifecycle, ADaemonWhoseSocketsAreDeletedExitsAndLeavesTheNextOnesAlone) {
  for (const bool is_stopped : {false, true}) {
    PrepareDaemon();
    const auto first = StartProgram({"kvdepotd", "--socket", socket(), "--host-pool-size=1MiB"});
    ASSERT_TRUE(
        Eventually([&] { return first->errors().find("is serving") != std::string::npos; }));
    first->Signal(SIGSTOP);
    for (const char* suffix : {"", ".fd", ".admin", ".lock"}) {
      ASSERT_TRUE(std::filesystem::remove(socket() + suffix));
    }
    Must(daemon().Start());
    if (is_stopped) first->Signal(SIGTERM);
    first->Signal(SIGCONT);
    EXPECT_THAT(Finish(*first), Exits(1, "has been deleted or replaced"));

    Worker worker = NewWorker();
    worker.Store(PromptKeys(1, 8));
    EXPECT_EQ(worker.Restore(PromptKeys(1, 8)), 8);
    EXPECT_EQ(Holdings().objects(), 8);
  }
}

TEST_P(FaultsLifecycle, AnOlderClientThatOffersAMailboxIsServed) {
  StartDaemon();
  Worker worker(backend(), kSmallModel, 8);
  const std::vector<Key> keys = PromptKeys(1, 8);
  Must(worker.Fill(keys, Range(0, 8)));
  const UniqueFd mailbox(memfd_create("mailbox", MFD_ALLOW_SEALING));
  RawClient older(socket(), worker.kv().Options());
  Must(older.Attach([&](v1::AttachRequest& request, client::DescriptorChannel& channel) {
    request.mutable_mailbox()->set_descriptor_index(Must(channel.AddCopy(mailbox.get())));
  }));
  Must(older.Store(older.TransferOf(keys, Range(0, 8))));
  EXPECT_EQ(NewWorker().Restore(keys), 8);
}

// Failure case 14. TiersHostPool checks the size of the pinned pieces.
TEST_P(FaultsLifecycle, AVeryLargePoolServesAndStopsWhileItGrows) {
  const uint64_t memory = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  PrepareDaemon(std::to_string(std::min(memory / 2, 64 * kGiB)));
  Must(daemon().Launch());
  ASSERT_TRUE(Eventually([&] { return IsHealthy(socket()); }, absl::Seconds(1)));
  const v1::HostPoolStatus first = Status().host_pool();
  EXPECT_LT(first.ready_bytes(), first.capacity_bytes());
  ASSERT_TRUE(Eventually([&] { return Status().host_pool().ready_bytes() > first.ready_bytes(); }));

  Worker worker = NewWorker();
  worker.Store(PromptKeys(1, 8));
  EXPECT_EQ(worker.Restore(PromptKeys(1, 8)), 8);
  EXPECT_TRUE(Eventually([&] {
    return (Status().host_pool().page_locked_bytes() > 0) == (backend() == Backend::kCuda);
  }));
  daemon().process().Signal(SIGTERM);
  EXPECT_EQ(daemon().process().Wait(absl::Seconds(30)), 0);
}

}  // namespace
}  // namespace kvdepot::test
