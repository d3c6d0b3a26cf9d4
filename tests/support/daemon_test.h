// The fixture of the tests that run against a real daemon, on each back end.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/harness/paged_worker.h"
#include "client/harness/private_daemon.h"
#include "client/harness/prompt.h"
#include "tests/support/checks.h"

#define SKIP_WITHOUT_GPU()                                                        \
  if (const absl::Status gpu = ::kvdepot::harness::FindGpu().status(); !gpu.ok()) \
  GTEST_SKIP() << "needs a GPU: " << gpu.message()

// Instantiates a suite for the host and a GPU; for either alone; or for each path of a GPU too.
#define ON_BOTH_BACK_ENDS(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(kCpu, kCuda), testing::PrintToStringParamName())
#define ON_THE_HOST(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(kCpu), testing::PrintToStringParamName())
#define ON_A_GPU(suite) \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(kCuda), testing::PrintToStringParamName())
#define ON_EVERY_PATH(suite)                                                         \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(kCpu, kCudaDirect, kCudaStaged), \
                           testing::PrintToStringParamName())

namespace kvdepot::test {

using harness::Backend;
using harness::ModelShape;
using harness::PromptKeys;
using harness::Shuffled;
using Ids = std::vector<int64_t>;

struct Target {
  const char* name;
  Backend backend;
  const char* path;
};
inline void PrintTo(const Target& target, std::ostream* out) { *out << target.name; }

inline constexpr Target kCpu{"cpu", Backend::kCpu, "auto"};
inline constexpr Target kCuda{"cuda", Backend::kCuda, "auto"};
inline constexpr Target kCudaDirect{"cuda_direct", Backend::kCuda, "direct"};
inline constexpr Target kCudaStaged{"cuda_staged", Backend::kCuda, "staged"};

// 16 KiB a block.
inline constexpr ModelShape kSmallModel{.layers = 4, .heads = 2, .head_size = 32};
// 1 MiB a block, for copies that last long enough to be interrupted.
inline constexpr ModelShape kLargeModel{.layers = 16, .heads = 8};

// `count` numbers from `first` on.
Ids Range(int64_t first, size_t count);

// A pretend worker with a client.
class Worker {
 public:
  using Edit = std::function<void(ClientOptions&)>;

  Worker(Backend backend, const ModelShape& shape, size_t blocks);

  void Attach(const std::string& socket, const Edit& edit = nullptr);
  void Detach() { client_.reset(); }

  // Computes the KV of `keys` into the first blocks, and stores it.
  Outcome Store(std::span<const Key> keys);
  // How many chunks hit. Takes no lasting lease.
  uint32_t HitChunks(std::span<const Key> keys);
  // Looks up, loads into shuffled blocks and checks all memory. Returns the chunks that hit.
  uint32_t Restore(std::span<const Key> keys);

  absl::Status Fill(std::span<const Key> keys, const Ids& blocks) {
    return kv_->Fill(keys, kv_->SlotsOf(blocks));
  }
  absl::Status Verify(std::span<const Key> keys, const Ids& blocks) const {
    return kv_->Verify(keys, kv_->SlotsOf(blocks));
  }
  absl::Status VerifyUntouched() const { return kv_->Verify({}, {}); }

  harness::PagedWorker& kv() { return *kv_; }
  Client& client() { return *client_; }

 private:
  size_t blocks_;
  std::unique_ptr<harness::PagedWorker> kv_;
  std::unique_ptr<Client> client_;
};

// At the end of each test it checks that the daemon is back where it began, and stops cleanly.
class DaemonTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  // `settings` is more YAML.
  void PrepareDaemon(const std::string& pool = "16MiB", const std::string& settings = "");
  void StartDaemon(const std::string& pool = "16MiB", const std::string& settings = "");

  Worker NewWorker(const ModelShape& shape = kSmallModel, size_t blocks = 64,
                   const Worker::Edit& edit = nullptr);

  // Returns once the daemon has stopped.
  void FreezeDaemon();
  void ThawDaemon();

  static Backend backend() { return GetParam().backend; }
  harness::PrivateDaemon& daemon() { return *daemon_; }
  std::string socket() const { return daemon_->socket(); }
  v1::GetStatusResponse Status() const { return Must(daemon_->GetStatus()); }
  v1::Holdings Holdings() const { return Status().holdings(); }
  bool BecomesPending(uint64_t transfers) const {
    return Eventually([&] { return Holdings().pending_transfers() == transfers; });
  }

 private:
  void ExpectNothingLeft();

  std::unique_ptr<harness::PrivateDaemon> daemon_;
};

}  // namespace kvdepot::test
