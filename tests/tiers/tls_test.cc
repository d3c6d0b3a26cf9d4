// TLS to Valkey or Redis, and the refusal of Sentinel.

#include <fstream>

#include "tests/support/redis.h"
#include "tests/tiers/tier_test.h"

namespace kvdepot::test::stores {
namespace {

class TiersTls : public testing::Test {
 protected:
  void Start(bool verifies_clients = false) {
    server_ = StartTlsServer(folder_.path(), verifies_clients);
    options_.addresses = {server_->tls_address()};
    options_.tls = {.mode = tiers::TlsOptions::Mode::kOn, .ca_path = File("ca.crt")};
  }
  std::string File(const char* name) const { return folder_.path() / name; }
  std::string Verdict() const {
    const auto tier = tiers::OpenCluster(options_);
    return (tier.ok() ? (*tier)->GenerationsOf({}, Soon()).status() : tier.status()).ToString();
  }

  const ScratchFolder folder_;
  std::unique_ptr<PrivateServer> server_;
  tiers::ClusterOptions options_ = {.timeout = std::chrono::seconds(5)};
};

TEST_F(TiersTls, AServerThatCannotBeVerifiedNeverSeesThePassword) {
  Start();
  EXPECT_EQ(Verdict(), "OK");
  options_.password = "secret";
  for (const std::string& authority : {File("stranger.crt"), std::string()}) {
    options_.tls.ca_path = authority;
    EXPECT_THAT(Verdict(), testing::ContainsRegex("not trusted.*cluster.ca"));
  }
  options_.tls.ca_path = File("ca.crt");
  options_.tls.server_name = "cache.example";
  EXPECT_THAT(Verdict(), testing::ContainsRegex("not for .cache.example.*cluster.server_name"));
  options_.tls.server_name = "";
  options_.addresses = {"localhost:" + server_->bus_port()};
  EXPECT_THAT(Verdict(), testing::HasSubstr("cluster.server_name"));
  EXPECT_EQ(Must(server_->Info("cmdstat_auth")), "");

  options_.password = "";
  options_.tls.server_name = "127.0.0.1";
  EXPECT_EQ(Verdict(), "OK");
  EXPECT_THAT(tiers::Probe(options_),
              testing::Not(testing::Contains(Finds(Finding::kProblem, ""))));
}

TEST_F(TiersTls, AServerMayVerifyTheDaemon) {
  Start(/*verifies_clients=*/true);
  EXPECT_THAT(Verdict(), testing::ContainsRegex("cluster.(certificate|tls)"));
  options_.tls.certificate_path = File("client.crt");
  options_.tls.key_path = File("tls.key");
  EXPECT_THAT(Verdict(), testing::ContainsRegex("INVALID_ARGUMENT.*cluster.key"));
  options_.tls.key_path = File("client.key");
  EXPECT_EQ(Verdict(), "OK");
}

TEST_F(TiersTls, AWrongPortOrFileNamesTheSetting) {
  Start();
  for (const char* const name : {"missing.crt", "ca.key"}) {
    options_.tls.ca_path = File(name);
    EXPECT_THAT(Verdict(), testing::ContainsRegex("INVALID_ARGUMENT.*cluster.ca"));
  }
  options_.timeout = std::chrono::milliseconds(300);
  options_.tls.ca_path = File("ca.crt");
  options_.addresses = {server_->address()};
  EXPECT_THAT(Verdict(), testing::ContainsRegex("cluster.tls|port has TLS"));
  options_.tls = {};
  options_.addresses = {server_->tls_address()};
  EXPECT_THAT(Verdict(), testing::HasSubstr("cluster.tls"));
}

TEST(TiersSentinel, IsRefusedByName) {
  const auto sentinel = StartServer({"--sentinel"});
  const std::string other = "localhost:" + sentinel->port();
  for (const auto& addresses : {std::vector{sentinel->address()}, {sentinel->address(), other}}) {
    const tiers::ClusterOptions options{.addresses = addresses,
                                        .timeout = std::chrono::seconds(30)};
    EXPECT_THAT(Must(tiers::OpenCluster(options))->GenerationsOf({}, Soon()).status().ToString(),
                testing::HasSubstr("Sentinel is not supported"));
    EXPECT_THAT(tiers::Probe(options), testing::Each(Finds(Finding::kProblem, "Sentinel")));
  }
}

}  // namespace
}  // namespace kvdepot::test::stores
