// Changing the settings of a daemon that is serving.

#include <csignal>
#include <fstream>

#include "tests/support/operator_test.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;
using testing::Not;

class CliReload : public OperatorTest {
 protected:
  void Write(const std::string& settings, const std::string& pool = "16MiB") {
    std::ofstream(daemon().folder() / "settings.yaml") << "host_pool.size: " << pool << "\n"
                                                       << settings;
  }
  bool Logs(const std::string& text) {
    return Eventually([&] { return daemon().process().errors().find(text) != std::string::npos; });
  }
};
ON_THE_HOST(CliReload);

TEST_P(CliReload, ANewTokenShutsOutTheOldOneAndLeavesOtherTenantsAlone) {
  const auto tenants = [](const std::string& token) {
    return "tenants: {chat: {token: " + token + "}, batch: {}}";
  };
  const auto worker_with = [this](const std::string& token) {
    return NewWorker(kSmallModel, 64, [&](ClientOptions& options) { options.token = token; });
  };
  StartDaemon("16MiB", tenants("first-token-0123456789"));
  Worker old = worker_with("first-token-0123456789");
  old.Store(PromptKeys(1, 8));
  const Worker other = NewWorkerOf("batch");

  Write(tenants("second-token-0123456789"));
  EXPECT_THAT(Cli({"reload"}), Exits(0, "tenants.chat.token"));
  EXPECT_TRUE(Eventually([&] {
    return absl::IsPermissionDenied(old.client().Lookup(PromptKeys(1, 8)).get().status);
  }));
  EXPECT_EQ(worker_with("second-token-0123456789").Restore(PromptKeys(1, 8)), 8);
  EXPECT_THAT(daemon().process().errors(),
              Not(HasSubstr("worker 2 (rank 0 of \"pretend\") detached")));
  EXPECT_THAT(daemon().process().errors(), Not(HasSubstr("token-0123456789")));
}

TEST_P(CliReload, SighupAppliesQuotasAndTimeouts) {
  StartDaemon("16MiB", "lease_time: 1h");
  Worker worker = NewWorkerOf("chat");
  worker.Store(PromptKeys(1, 32));
  Write("tenants: {chat: {quota: 128KiB}}\nlease_time: 1ms\nlog.level: debug");
  daemon().process().Signal(SIGHUP);
  ASSERT_TRUE(Logs("tenants.chat.quota has changed"));
  EXPECT_EQ(worker.client().Lookup(PromptKeys(1, 32)).get().chunks, 8);
  EXPECT_TRUE(Eventually([this] { return Holdings().leases() == 0; }));
  EXPECT_EQ(Status().log_level(), "debug");
  EXPECT_THAT(Cli({"config", "show"}).output, testing::ContainsRegex("lease_time[^\n]*1ms"));
}

TEST_P(CliReload, BadSettingsChangeNothingAndThoseThatNeedARestartAreNamed) {
  StartDaemon();
  Write("log.level: debug\nlease_tmie: 1s");
  EXPECT_THAT(Cli({"reload"}), Exits(2, "lease_tmie"));
  daemon().process().Signal(SIGHUP);
  EXPECT_TRUE(Logs("lease_tmie"));
  EXPECT_EQ(Status().log_level(), "info");

  Write("log.level: debug\ntransfer.codec: lossless", "32MiB");
  for (int time = 0; time < 2; ++time) {
    EXPECT_THAT(Cli({"reload"}), Exits(1, "host_pool.size, transfer.codec"));
  }
  EXPECT_EQ(Status().log_level(), "debug");
  EXPECT_THAT(Cli({"config", "show"}).output, testing::ContainsRegex("host_pool.size[^\n]*16 MiB"));
}

TEST_P(CliReload, NewCertificatesAndTokensAreServedAtTheSamePorts) {
  PrepareDaemon("16MiB",
                "tcp: {admin: 0, metrics: 0, certificate: tls.crt, key: tls.key, "
                "token_file: tcp.token}\naccess.admin_token_file: admin.token");
  MakeSecrets(daemon().folder());
  Must(daemon().Start());
  const Arguments places = {daemon().folder(), Status().admin_address(),
                            Status().metrics_address()};
  const auto run = [&](const std::string& script) { return RunScript("cd $1; " + script, places); };
  const auto both_answer = [&](const std::string& ca, const std::string& token) {
    const int admin =
        run(fmt::format("kvdepot --address $2 --ca {} --token-file {} status", ca, token)).code;
    const int metrics = run(fmt::format("curl -fsS --noproxy 127.0.0.1 --cacert {} -H "
                                        "\"Authorization: Bearer $(cat {})\" https://$3/metrics",
                                        ca, token))
                            .code;
    EXPECT_EQ(admin == 0, metrics == 0);
    return admin == 0;
  };
  ASSERT_EQ(run("for f in ca.crt tcp.token admin.token; do cp $f old.$f; done").code, 0);
  MakeSecrets(daemon().folder());
  ASSERT_EQ(run("openssl rand -hex 16 >tcp.token").code, 0);
  EXPECT_TRUE(both_answer("old.ca.crt", "old.tcp.token"));
  EXPECT_THAT(run("kvdepot --address $2 --ca old.ca.crt --token-file old.admin.token reload"),
              Exits(1, "reload on the admin socket"));

  EXPECT_THAT(Cli({"reload", "--token-file", daemon().folder() / "old.admin.token"}),
              Exits(0, "tcp.certificate"));
  EXPECT_TRUE(both_answer("ca.crt", "tcp.token"));
  EXPECT_FALSE(both_answer("ca.crt", "old.tcp.token"));
  EXPECT_FALSE(both_answer("old.ca.crt", "tcp.token"));
}

}  // namespace
}  // namespace kvdepot::test
