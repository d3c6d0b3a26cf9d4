#pragma once

#include <csignal>
#include <fstream>

#include "tests/support/helped_store.h"
#include "tests/support/operator_test.h"
#include "tests/support/redis.h"

namespace kvdepot::test {

inline constexpr const char* kOnDisk = "disk: {path: disk, size: 256MiB}\n";

inline constexpr Target kMooncake{"mooncake", Backend::kCpu, "auto"};
inline constexpr Target kS3{"s3", Backend::kCpu, "auto"};

class LowerTierTest : public OperatorTest {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_STORE(GetParam().name);
    OperatorTest::SetUp();
  }

  // On the store that the test's parameter names, or else on Valkey or Redis.
  std::string OnCluster() {
    if (NeedsHelper(GetParam().name)) {
      if (!helped_) helped_.emplace(GetParam().name);
      return fmt::format("cluster: {{helper: {}, timeout: 5s}}\n", helped_->helper->socket());
    }
    if (!server_)
      server_ = StartServer({"--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"});
    return fmt::format("cluster.addresses: {}\n", server_->address());
  }
  void StartWithTier(const std::string& pool = "16MiB") {
    const bool is_shared =
        GetParam().name == std::string("cluster") || NeedsHelper(GetParam().name);
    StartDaemon(pool, (is_shared ? OnCluster() : kOnDisk) + std::string("fetch_timeout: 20s"));
  }
  void Restart(int signal = SIGTERM) {
    daemon().process().Signal(signal);
    EXPECT_EQ(daemon().process().Wait(absl::Minutes(1)), signal == SIGTERM ? 0 : 128 + signal);
    Must(daemon().Start());
  }
  // With a host pool of 16 MiB, and these settings in place of all earlier ones.
  void RestartWith(const std::string& settings, int signal = SIGTERM) {
    std::ofstream(daemon().folder() / "settings.yaml")
        << "host_pool.size: 16MiB\nfetch_timeout: 20s\n"
        << settings;
    Restart(signal);
  }
  // Waits until write-behind has dealt with all that has been offered.
  void Settle() const {
    ASSERT_TRUE(Eventually([&] { return TierState().queued_objects() == 0; }));
  }
  void Flush() const { ASSERT_THAT(Cli({"flush"}), Exits(0, "Flushed")); }
  v1::TierStatus TierState(int tier = 0) const { return Status().tiers(tier); }

  // A daemon on another machine, and a worker of its.
  struct Peer {
    explicit Peer(const std::string& settings)
        : daemon(Must(harness::PrivateDaemon::Create("host_pool.size: 16MiB\nfetch_timeout: 20s\n" +
                                                     settings))) {
      Must(daemon->Start());
      worker.Attach(daemon->socket());
    }
    Result Cli(const char* command) const {
      return RunScript(fmt::format(R"(kvdepot --socket "$1" {})", command), {daemon->socket()});
    }

    std::unique_ptr<harness::PrivateDaemon> daemon;
    Worker worker{Backend::kCpu, kSmallModel, 64};
  };

  std::unique_ptr<PrivateServer> server_;
  std::optional<HelpedStore> helped_;
};

}  // namespace kvdepot::test
