#include "tests/support/daemon_test.h"

#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <numeric>

#include "client/harness/attach.h"

namespace kvdepot::test {
namespace {

// What a process holds of workers: their memfds, open or mapped, their pidfds, and connections to
// its descriptor socket. The daemon's own pidfd counts as one.
int WorkerResources(pid_t pid, const std::string& socket) {
  const std::string proc = fmt::format("/proc/{}/", pid);
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(proc + "fd")) {
    std::error_code closed;
    const std::string target = std::filesystem::read_symlink(entry, closed);
    count +=
        target.find("memfd:kvdepot") != target.npos || target.find("pidfd") != target.npos ? 1 : 0;
  }
  std::ifstream maps(proc + "maps");
  for (std::string line; std::getline(maps, line);) {
    count += line.find("memfd:kvdepot") != line.npos ? 1 : 0;
  }
  std::ifstream sockets(proc + "net/unix");
  int ends = 0;
  for (std::string line; std::getline(sockets, line);)
    ends += line.ends_with(socket + ".fd") ? 1 : 0;
  return count + std::max(ends - 1, 0);
}

}  // namespace

Ids Range(int64_t first, size_t count) {
  Ids numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Worker::Worker(Backend backend, const ModelShape& shape, size_t blocks)
    : blocks_(blocks), kv_(Must(harness::PagedWorker::Create(backend, shape, blocks))) {
  Must(kv_->Poison());
}

void Worker::Attach(const std::string& socket, const Edit& edit) {
  ClientOptions options = kv_->Options();
  if (edit) edit(options);
  client_ = Must(harness::Attach(options, socket));
}

Outcome Worker::Store(std::span<const Key> keys) {
  const Ids blocks = Range(0, keys.size());
  Must(Fill(keys, blocks));
  Outcome outcome = client_->Store({.keys = keys, .addresses = {Blocks{blocks}}}).Wait();
  Must(outcome.status);
  return outcome;
}

uint32_t Worker::HitChunks(std::span<const Key> keys) {
  const Hit hit = client_->Lookup(keys).get();
  Must(hit.status);
  client_->Release(hit.lease);
  return hit.chunks;
}

uint32_t Worker::Restore(std::span<const Key> keys) {
  const Hit hit = client_->Lookup(keys).get();
  Must(hit.status);
  keys = keys.first(hit.chunks);
  const Ids blocks = Shuffled(blocks_, keys.size(), hit.lease);
  Must(kv_->Poison());
  Must(client_->Load({.keys = keys, .addresses = {Blocks{blocks}}, .lease = hit.lease})
           .Wait()
           .status);
  Must(Verify(keys, blocks));
  return hit.chunks;
}

void DaemonTest::SetUp() {
  if (backend() == Backend::kCuda) {
    SKIP_WITHOUT_GPU();
  }
}

void DaemonTest::TearDown() {
  if (!daemon_) return;
  if (!daemon_->process().Wait(absl::ZeroDuration())) {
    ThawDaemon();
    ExpectNothingLeft();
    daemon_->process().Signal(SIGTERM);
  }
  EXPECT_EQ(daemon_->process().Wait(absl::Seconds(30)), 0);
  EXPECT_FALSE(std::filesystem::exists(socket()));
  if (HasFailure()) std::cout << "The daemon's log:\n" << daemon_->process().errors();
}

void DaemonTest::ExpectNothingLeft() {
  EXPECT_TRUE(Eventually([this] {
    const v1::Holdings now = Holdings();
    return now.instances() + now.workers() + now.mapped_bytes() + now.in_use_objects() +
               now.leases() + now.pending_transfers() ==
           0;
  })) << Holdings().DebugString();
  EXPECT_TRUE(
      Eventually([this] { return WorkerResources(daemon_->process().pid(), socket()) <= 1; }));

  // No reservation is left: the pool holds the tenants' objects, each rounded up, and no more.
  EXPECT_TRUE(Eventually([this] {
    const v1::GetStatusResponse status = Status();
    uint64_t held = 255 * status.holdings().objects();
    for (const v1::TenantStatus& tenant : status.tenants()) held += tenant.used_bytes();
    return status.host_pool().used_bytes() <= held;
  })) << Status().DebugString();
}

void DaemonTest::PrepareDaemon(const std::string& pool, const std::string& settings) {
  daemon_ = Must(harness::PrivateDaemon::Create(
      fmt::format("host_pool.size: {}\ntransfer.path: {}\n{}\n", pool, GetParam().path, settings)));
}

void DaemonTest::StartDaemon(const std::string& pool, const std::string& settings) {
  PrepareDaemon(pool, settings);
  Must(daemon_->Start());
}

Worker DaemonTest::NewWorker(const ModelShape& shape, size_t blocks, const Worker::Edit& edit) {
  Worker worker(backend(), shape, blocks);
  worker.Attach(socket(), edit);
  return worker;
}

void DaemonTest::FreezeDaemon() {
  daemon_->process().Signal(SIGSTOP);
  siginfo_t info{};
  waitid(P_PID, daemon_->process().pid(), &info, WSTOPPED);
}

void DaemonTest::ThawDaemon() { daemon_->process().Signal(SIGCONT); }

}  // namespace kvdepot::test
