// What a fleet needs of the daemon: a store that machines share, encryption, and locations.

#include <fcntl.h>
#include <sched.h>

#include <deque>

#include "tests/support/lower_tier_test.h"

namespace kvdepot::test {
namespace {

// Two network namespaces with a cable between them. A program runs where this thread is.
class TwoNetworks {
 public:
  static constexpr std::array kAddresses = {"192.0.2.1", "192.0.2.2"};

  TwoNetworks() {
    for (UniqueFd& network : networks_) {
      EXPECT_EQ(unshare(CLONE_NEWNET), 0);
      network = Current();
    }
    const std::string first = fmt::format("/proc/{}/fd/{}", getpid(), networks_[0].get());
    EXPECT_THAT(RunScript("ip link add cable type veth peer name cable netns $1", {first}),
                Exits(0, ""));
    for (size_t i = 0; i < networks_.size(); ++i) {
      Enter(i);
      EXPECT_THAT(
          RunScript("ip address add $1/24 dev cable && ip link set cable up && ip link set lo up",
                    {kAddresses.at(i)}),
          Exits(0, ""));
    }
  }
  ~TwoNetworks() { setns(original_.get(), CLONE_NEWNET); }

  void Enter(size_t network) const {
    EXPECT_EQ(setns(networks_.at(network).get(), CLONE_NEWNET), 0);
  }

 private:
  static UniqueFd Current() {
    return UniqueFd(open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC));
  }

  const UniqueFd original_ = Current();
  std::array<UniqueFd, 2> networks_;
};

class TiersFleet : public LowerTierTest {};
INSTANTIATE_TEST_SUITE_P(, TiersFleet, testing::Values(kMooncake, kS3),
                         testing::PrintToStringParamName());

TEST_P(TiersFleet, OneMachineHitsWhatAnotherStoredUntilItIsPurged) {
  if (RunScript("unshare --net ip link").code != 0) GTEST_SKIP() << "needs network namespaces";
  const TwoNetworks networks;
  networks.Enter(0);
  const auto store =
      Must(bench::PrivateStore::Start({GetParam().name, TwoNetworks::kAddresses[0]}));
  std::vector<std::unique_ptr<bench::PrivateHelper>> helpers;
  std::deque<Peer> machines;
  for (size_t i = 0; i < 2; ++i) {
    networks.Enter(i);
    helpers.push_back(
        Must(bench::PrivateHelper::Start(store->HelperCommand(TwoNetworks::kAddresses.at(i)))));
    machines.emplace_back(fmt::format("cluster: {{helper: {}, timeout: 5s}}\nencryption.key: {}",
                                      helpers.back()->socket(), std::string(32, 'k')));
  }
  Peer& a = machines[0];
  Peer& b = machines[1];
  const std::vector<Key> keys = PromptKeys(1, 60);
  a.worker.Store(keys);
  b.worker.Store(PromptKeys(2, 9));
  for (const Peer& machine : machines) ASSERT_THAT(machine.Cli("flush"), Exits(0, "Flushed"));
  if (GetParam().name == std::string("s3")) {
    EXPECT_LT(Must(store->Dump()).size(), 15);
  }

  EXPECT_EQ(b.worker.Restore(std::span(keys).first(35)), 35);
  EXPECT_EQ(a.worker.Restore(PromptKeys(2, 20)), 9);
  EXPECT_THAT(b.Cli("status").output,
              testing::ContainsRegex("(Mooncake Store|S3 bucket).*encrypted"));
  EXPECT_EQ(Must(b.daemon->GetStatus()).tiers(0).hit_tokens(), 35 * 16);

  ASSERT_THAT(a.Cli("purge --all --erase --yes"), Exits(0, ""));
  EXPECT_EQ(b.worker.Restore(keys), 0);
  EXPECT_THAT(Must(store->Dump()), testing::IsEmpty());
}

class TiersOfMachine : public LowerTierTest {};
ON_THE_HOST(TiersOfMachine);

TEST_P(TiersOfMachine, WithAKeyPlainRecordsHitOnlyWhereTheSettingSays) {
  const std::string both = kOnDisk + OnCluster();
  StartDaemon("16MiB", both);
  NewWorker().Store(PromptKeys(1, 5));
  MakeSecrets(daemon().folder());
  const std::string key = "encryption.key_file: tcp.token\n";
  const auto hit_with = [&](const std::string& settings, uint64_t prompt) {
    RestartWith(settings);
    return NewWorker().Restore(PromptKeys(prompt, 5));
  };
  EXPECT_EQ(hit_with(OnCluster() + key, 1), 0);
  EXPECT_EQ(hit_with(both + key + "encryption.plain_records: none", 1), 0);
  NewWorker().Store(PromptKeys(2, 5));
  EXPECT_EQ(hit_with(both, 2), 0);
  EXPECT_EQ(hit_with(both + "encryption.key_file: admin.token", 2), 0);
  EXPECT_EQ(hit_with(OnCluster() + key, 2), 5);
  EXPECT_EQ(hit_with(kOnDisk + key, 2), 5);
  EXPECT_EQ(hit_with(kOnDisk + key, 1), 5);
  EXPECT_EQ(hit_with(OnCluster() + key + "encryption.plain_records: all", 1), 5);
}

TEST_P(TiersOfMachine, SettingsThatCannotWorkTogetherAreRefusedByName) {
  PrepareDaemon();
  for (const auto& [settings, text] : std::vector<std::pair<std::string, std::string>>{
           {"cluster: {helper: h.sock, addresses: 'a:1'}", "leave out cluster.addresses"},
           {"cluster: {helper: h.sock, key_prefix: a b}", "key prefix"},
           {"cluster: {addresses: 'a:1', ca: ca.crt}", "set cluster.tls to true"},
           {"cluster: {addresses: 'a:1', tls: true, ca: ca.crt}", "as cluster.ca: No such file"},
           {"cluster: {addresses: 'a:1', tls: true, key: k}", "set cluster.certificate"},
           {"encryption.plain_records: none", "set encryption.key_file"},
           {"encryption.key: short", "openssl rand"}}) {
    std::ofstream(daemon().folder() / "bad.yaml") << settings;
    const Result result =
        RunProgram({"kvdepotd", "--socket", socket(), "--config", daemon().folder() / "bad.yaml"});
    EXPECT_NE(result.code, 0);
    EXPECT_THAT(result.errors, testing::HasSubstr(text));
  }
  Must(daemon().Start());
}

TEST_P(TiersOfMachine, LocateSaysWhereChunksAreAndChangesNothing) {
  StartDaemon("16MiB", kOnDisk);
  const std::vector<Key> keys = PromptKeys(1, 3);
  const std::vector<std::string> salts(3, "salt");
  const auto places = [&] { return NewWorker().client().Locate(keys, salts).get().places; };
  const auto store = [&] {
    const Ids blocks = Range(0, 2);
    Must(NewWorker()
             .client()
             .Store(
                 {.keys = std::span(keys).first(2), .addresses = {Blocks{blocks}}, .salt = "salt"})
             .Wait()
             .status);
    Flush();
  };
  store();
  ASSERT_THAT(Cli({"purge", "--salt", "salt", "--yes"}), Exits(0, ""));
  EXPECT_THAT(places(), testing::ElementsAre(0, 0, 0));
  store();
  EXPECT_THAT(places(), testing::ElementsAre(3, 3, 0));
  Restart();
  EXPECT_THAT(places(), testing::ElementsAre(2, 2, 0));
  EXPECT_EQ(TierState().read_bytes() + Status().counters().lookup_tokens(), 0);
  EXPECT_THAT(NewWorker().client().Locate(keys, std::span(salts).first(1)).get().status,
              FailsWith(absl::StatusCode::kInvalidArgument, "one for each key"));
  ASSERT_THAT(Cli({"drain"}), Exits(0, ""));
  EXPECT_THAT(places(), testing::ElementsAre(0, 0, 0));
}

}  // namespace
}  // namespace kvdepot::test
