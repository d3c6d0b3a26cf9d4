// The cluster tier on one server: sharing, damage, and a server that is not well.

#include <csignal>
#include <set>

#include "tests/sanitizers/skip.h"
#include "tests/support/redis.h"
#include "tests/tiers/tier_test.h"

namespace kvdepot::test::stores {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

class TiersServer : public testing::Test {
 protected:
  void Start(PrivateServer::Words settings = {}) {
    server_ = StartServer(std::move(settings));
    options_.addresses = {server_->address()};
  }
  std::unique_ptr<Tier> Open() { return Must(tiers::OpenCluster(options_)); }
  PrivateServer::Words Call(const PrivateServer::Words& words) {
    return Must(server_->Call(words));
  }

  // The key of that part of the only record that has one.
  std::string PartKey(int part) { return Call({"KEYS", "*:1:*:" + std::to_string(part)}).at(0); }

  std::unique_ptr<PrivateServer> server_;
  tiers::ClusterOptions options_ = {.timeout = 30s};
};

// Failure case 30.
TEST_F(TiersServer, DaemonsShareRecordsAndPurges) {
  Start();
  const auto a = Open();
  const auto b = Open();
  const Records old = Numbered(*a, 0, 4, 5000);
  Put(*a, {old[0], old[1]});
  EXPECT_EQ(Get(*b, Numbered(*b, 0, 4, 5000)), "1100");

  ASSERT_OK(b->Purge(Breadth::kNamespace, kScope, Soon()));
  Put(*a, old);  // It has not heard yet.
  EXPECT_EQ(GenerationOf(*a), GenerationOf(*b));
  EXPECT_EQ(Get(*b, Numbered(*b, 0, 4, 5000)), Misses(4));

  options_.key_prefix = "other";
  EXPECT_EQ(Get(*Open(), old), Misses(4));
}

TEST_F(TiersServer, ALostOrDamagedTokenIsAPurgeAndNeverAnUndo) {
  Start();
  const auto tier = Open();
  std::set generations = {GenerationOf(*tier)};
  ASSERT_OK(tier->Purge(Breadth::kNamespace, kScope, Soon()));
  generations.insert(GenerationOf(*tier));
  for (const std::string& key : Call({"KEYS", "*tokens*"})) {
    Call({"DEL", key});
    generations.insert(GenerationOf(*tier));
    Call({"SET", key, "junk"});
    generations.insert(GenerationOf(*tier));
  }
  EXPECT_EQ(generations.size(), 2 + 3 * 2);
}

TEST_F(TiersServer, AllKeysExpireUnlessTheyAreUsed) {
  Start();
  options_.expiry = 1h;
  const auto tier = Open();
  const Records records = Numbered(*tier, 0, 1, 2 * kMiB);
  Put(*tier, records);
  const PrivateServer::Words keys = Call({"KEYS", "*"});
  ASSERT_EQ(keys.size(), 3 + 3);
  const auto expect_an_hour_then_shorten = [&] {
    for (const std::string& key : keys) {
      EXPECT_NEAR(std::stod(Call({"TTL", key}).at(0)), 3600, 300) << key;
      Call({"EXPIRE", key, "1000"});
    }
  };
  expect_an_hour_then_shorten();
  EXPECT_EQ(Get(*tier, Numbered(*tier, 0, 1, 2 * kMiB)), "1");
  expect_an_hour_then_shorten();
  EXPECT_EQ(Put(*tier, Numbered(*tier, 0, 1, 2 * kMiB)), Tally{.present = 1});
  expect_an_hour_then_shorten();
}

// Failure case 28.
TEST_F(TiersServer, DamageIsOneFailureAndThenAMiss) {
  Start();
  const auto tier = Open();
  const Records records = Numbered(*tier, 0, 1, 2 * kMiB);
  tier->Write(RecordSet(records).Fill(/*variant=*/2).records(), WriteMode::kBehind, Soon());
  const std::string key = PartKey(1);
  const std::string from_another_writer = Call({"GET", key}).at(0);
  Call({"DEL", key});
  EXPECT_EQ(Has(*tier, records) + Get(*tier, records), "00");  // An evicted part is no failure.

  uint64_t failures = 0;
  for (const PrivateServer::Words& damage : std::vector<PrivateServer::Words>{
           {"BITFIELD", key, "INCRBY", "u1", "4000000", "1"},
           {"BITFIELD", key, "INCRBY", "u1", "48", "1"},  // The codec.
           {"SET", key, from_another_writer.substr(0, 1000)},
           {"SET", key, from_another_writer},
           {"COPY", PartKey(0), key, "REPLACE"},
           {"EVAL", "redis.call('DEL', KEYS[1]) redis.call('LPUSH', KEYS[1], 1)", "1", key}}) {
    ASSERT_EQ(Put(*tier, records), Tally{.written = 1});
    ASSERT_EQ(Get(*tier, records), "1");
    Call(damage);
    EXPECT_EQ(Get(*tier, records), "0");
    EXPECT_EQ(Has(*tier, records) + Get(*tier, records), "00");
    EXPECT_EQ(tier->GetReport().failures, ++failures);
  }
}

TEST_F(TiersServer, ABatchIsPipelined) {
  Start();
  const auto tier = Open();
  const Records records = Numbered(*tier, 0, 2000, 256);
  const auto reads = [&] { return std::stoi(Must(server_->Info("total_reads_processed"))); };
  const int before = reads();
  EXPECT_EQ(Put(*tier, records), Tally{.written = 2000});
  EXPECT_EQ(Has(*tier, records) + Get(*tier, records), Hits(4000));
  EXPECT_LT(reads() - before, 400);  // For 8,000 commands.
}

TEST_F(TiersServer, OpensWhileTheServerIsDownAndConnectsLater) {
  Start();
  server_->Kill();
  options_.addresses = {"localhost:" + server_->port()};
  const auto tier = Open();
  EXPECT_THAT(tier->GenerationsOf({}, Soon()), FailsWith(StatusCode::kUnavailable, "is running"));
  EXPECT_FALSE(tier->GetReport().reachable);
  EXPECT_THAT(Probe(options_), ElementsAre(Finds(Finding::kProblem, "refused")));

  Must(server_->Restart());
  ASSERT_TRUE(Eventually([&] { return tier->GenerationsOf({}, Soon()).ok(); }));
  EXPECT_TRUE(tier->GetReport().reachable);
  const uint64_t failures = tier->GetReport().failures;
  Must(server_->Restart());  // Between calls, that is not even a failure.
  EXPECT_EQ(Put(*tier, Numbered(*tier, 0, 1, 256)), Tally{.written = 1});
  EXPECT_EQ(tier->GetReport().failures, failures);
}

// Failure case 29.
TEST_F(TiersServer, AStalledServerCostsADeadlineAndNoMemory) {
  Start();
  const auto tier = Open();
  const Records records = Numbered(*tier, 0, 32, kMiB);
  Put(*tier, records);
  RecordSet set(records);
  set.Fill();
  server_->process().Signal(SIGSTOP);
  const uint64_t kib = ProcessFigure("/proc/self/status", "RssAnon");
  for (int i = 0; i < 30; ++i) {  // Were they to wait for the timeout, there would be a failure.
    const auto briefly = [] { return absl::Now() + absl::Milliseconds(5); };
    EXPECT_EQ(tier->Read(set.records(), briefly()), std::vector(32, false));
    EXPECT_EQ(Tally::Of(tier->Write(set.records(), WriteMode::kBehind, briefly())),
              Tally{.failed = 32});
  }
  const uint64_t kib_after = ProcessFigure("/proc/self/status", "RssAnon");
  EXPECT_EQ(tier->GetReport().late_calls, 60);
  EXPECT_EQ(tier->GetReport().failures, 0);
  server_->process().Signal(SIGCONT);
  EXPECT_EQ(Get(*tier, records), Hits(32));
  SKIP_UNDER_SANITIZER("it keeps freed memory, so only the other checks were made");
  EXPECT_LT(kib_after, kib + 4096);
}

TEST_F(TiersServer, ASilentServerIsLeftAloneWhateverTheDeadlines) {
  Start();
  options_.timeout = 200ms;
  server_->process().Signal(SIGSTOP);
  for (const absl::Duration patience : {absl::Milliseconds(20), absl::Minutes(1)}) {
    const auto tier = Open();
    const auto ask = [&] { return tier->GenerationsOf({}, absl::Now() + patience).status(); };
    ASSERT_TRUE(Eventually([&] { return absl::IsUnavailable(ask()); }));
    for (int i = 0; i < 50; ++i) {
      EXPECT_THAT(ask(), FailsWith(StatusCode::kUnavailable, "no answer for 200ms"));
    }
    EXPECT_LE(tier->GetReport().failures, 3);  // It is 1, unless this test is itself held up.
  }
}

TEST_F(TiersServer, AFullServerFailsWritesOnceAndStillReadsAndPurges) {
  Start();
  const auto tier = Open();
  const Records records = Numbered(*tier, 0, 4, kMiB);
  Put(*tier, {records[0]});
  Call({"CONFIG", "SET", "maxmemory", "1"});
  EXPECT_EQ(Put(*tier, records), (Tally{.present = 1, .failed = 3}));
  EXPECT_EQ(Get(*tier, records), "1000");
  EXPECT_EQ(tier->GetReport().failures, 1);
  EXPECT_THAT(tier->GetReport().last_error, FailsWith(StatusCode::kAborted, "allkeys-lru"));
  EXPECT_OK(tier->Purge(Breadth::kNamespace, kScope, Soon()));

  Call({"CONFIG", "SET", "maxmemory", "0"});
  const Records later = Numbered(*tier, 0, 4, kMiB);
  EXPECT_TRUE(Eventually([&] { return Put(*tier, later).written == 4; }));
}

TEST_F(TiersServer, LogsInWithTheDocumentedRightsAndNeverShowsThePassword) {
  Start({"--requirepass", "admin-secret"});
  Call({"ACL", "SETUSER", "depot", "on", ">user secret", "~kvdepot:*", "+ping", "+asking", "+info",
        "+wait", "+exists", "+getex", "+set", "+psetex", "+pexpire", "+unlink", "+cluster|myid"});
  EXPECT_THAT(Open()->GenerationsOf({}, Soon()), FailsWith(StatusCode::kUnauthenticated, "wants"));
  options_.password = "wrong-secret";
  const std::vector<Finding> findings = Probe(options_);
  ASSERT_THAT(findings, ElementsAre(Finds(Finding::kProblem, "check the user and the password")));
  EXPECT_THAT(findings[0].text, testing::Not(HasSubstr("secret")));

  for (const auto& [user, password] : {std::pair("", "admin-secret"), {"depot", "user secret"}}) {
    options_.user = user;
    options_.password = password;
    const auto tier = Open();
    Put(*tier, Numbered(*tier, 0, 1, 256));
    EXPECT_EQ(Has(*tier, Numbered(*tier, 0, 1, 256)) + Get(*tier, Numbered(*tier, 0, 1, 256)),
              "11");
    EXPECT_OK(tier->Purge(Breadth::kEverything, {}, Soon()));
  }
  options_.key_prefix = "not-mine";
  EXPECT_THAT(Probe(options_), testing::Contains(Finds(Finding::kProblem, "grant the user")));
}

TEST_F(TiersServer, AProbeJudgesTheServersSettingsAndWritesNothing) {
  Start();
  EXPECT_THAT(Probe(options_), ElementsAre(Finds(Finding::kWarning, "has no limit")));
  Call({"CONFIG", "SET", "maxmemory", "100mb"});
  EXPECT_THAT(Probe(options_), ElementsAre(Finds(Finding::kWarning, "will refuse writes")));
  Call({"CONFIG", "SET", "maxmemory-policy", "allkeys-lru"});
  EXPECT_THAT(Probe(options_), ElementsAre(Finds(Finding::kFine, "answers")));
  EXPECT_THAT(Call({"KEYS", "*"}), testing::IsEmpty());
}

TEST_F(TiersServer, UnrelatedServersAreRefused) {
  Start();
  const auto other = StartServer();
  options_.addresses.push_back(other->address());
  EXPECT_THAT(Open()->GenerationsOf({}, Soon()),
              FailsWith(StatusCode::kFailedPrecondition, "no node of a cluster"));
}

TEST(TiersClusterOptions, BadOnesAreRefusedByName) {
  for (const auto& [options, text] : std::vector<std::pair<tiers::ClusterOptions, std::string>>{
           {{}, "no address"},
           {{.addresses = {"localhost"}}, "\"localhost\" is not an address"},
           {{.addresses = {"localhost:65536"}}, "not an address"},
           {{.addresses = {"redis://:secret@localhost:1"}}, "an address is a URL"},
           {{.addresses = {"localhost:1"}, .key_prefix = "{a}"}, "braces"},
           {{.addresses = {"localhost:1"}, .expiry = 0ms}, "1ms or more"}}) {
    EXPECT_THAT(tiers::OpenCluster(options), FailsWith(StatusCode::kInvalidArgument, text));
  }
}

}  // namespace
}  // namespace kvdepot::test::stores
