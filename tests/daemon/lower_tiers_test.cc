// The disk and the cluster, as workers and operators meet them.

#include <absl/strings/str_join.h>

#include <csignal>
#include <fstream>
#include <random>

#include "common/limits.h"
#include "tests/sanitizers/skip.h"
#include "tests/support/hybrid_worker.h"
#include "tests/support/lower_tier_test.h"
#include "tests/support/plausible_kv.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

constexpr Target kDisk{"disk", Backend::kCpu, "auto"};
constexpr Target kDiskAndGpu{"disk_cuda", Backend::kCuda, "auto"};
constexpr Target kCluster{"cluster", Backend::kCpu, "auto"};

class TiersBelow : public LowerTierTest {};
INSTANTIATE_TEST_SUITE_P(, TiersBelow,
                         testing::Values(kDisk, kDiskAndGpu, kCluster, kMooncake, kS3),
                         testing::PrintToStringParamName());

TEST_P(TiersBelow, WhatTheHostPoolHasLostComesBackAndIsCounted) {
  StartWithTier("1MiB");
  Worker worker = NewWorker();
  for (uint64_t prompt = 0; prompt < 6; ++prompt) {
    worker.Store(PromptKeys(prompt, 24));
    ASSERT_TRUE(Eventually(
        [&] { return TierState().written_bytes() == Status().counters().stored_bytes(); }));
  }
  for (uint64_t prompt = 0; prompt < 6; ++prompt)
    EXPECT_EQ(worker.Restore(PromptKeys(prompt, 40)), 24);
  EXPECT_GE(TierState().hit_tokens(), (6 * 24 - 64) * 16);
  EXPECT_EQ(TierState().hit_tokens() / 16 * kSmallModel.block_bytes(), TierState().read_bytes());
  EXPECT_THAT(Cli({"status"}).output,
              testing::ContainsRegex(TierState().name() + " .*\n +[0-9,]+ tokens hit"));
  EXPECT_EQ(CliJson({"top", "--count=1", "--interval=1ms"})["tiers"][1]["name"],
            TierState().name());
  // The test's bucket has no rule that expires records.
  const std::string result = GetParam().name == std::string("s3") ? "warning +S3" : "ok";
  EXPECT_THAT(Cli({"doctor"}).output,
              testing::ContainsRegex(TierState().name() + " tier +" + result));
}

TEST_P(TiersBelow, CodedObjectsStayCodedAndLoadWithTheCodecOff) {
  const std::string tier = (GetParam().name == std::string("cluster") ? OnCluster() : kOnDisk) +
                           std::string("fetch_timeout: 20s\n");
  StartDaemon("16MiB", tier + "transfer.codec: lossless");
  auto sample = PlausibleKv(8 * kSmallModel.block_bytes(), 1);
  harness::FillWithNoise(std::span(sample).last(kSmallModel.page_bytes()), 1);  // Some stay plain.
  Worker worker = NewWorker();
  Must(worker.kv().UseSample(sample));
  worker.Store(PromptKeys(1, 64));
  worker.Detach();

  std::ofstream(daemon().folder() / "settings.yaml") << tier << "host_pool.size: 16MiB";
  Restart();
  worker.Attach(socket());
  EXPECT_EQ(worker.Restore(PromptKeys(1, 64)), 64);
  EXPECT_LT(TierState().read_bytes(), 64 * kSmallModel.block_bytes() * 9 / 10);
}

TEST_P(TiersBelow, ACleanStopKeepsEveryShardAndOnlyWhatIsNeededIsFetched) {
  StartWithTier();
  const auto engine = [this] {
    std::vector<HybridWorker> ranks;
    ranks.reserve(2);
    for (uint32_t rank = 0; rank < 2; ++rank) {
      ranks.emplace_back(backend(), std::vector<GroupShape>{{}, {.window = 40}, {.replica_of = 0}},
                         64, socket(), [rank](ClientOptions& options) {
                           options.name_space.ranks = 2;
                           options.instance = "engine";
                           options.rank = rank;
                         });
    }
    return ranks;
  };
  const std::vector<Key> keys = PromptKeys(1, 20);
  for (HybridWorker& rank : engine()) Must(rank.Store(keys).status);
  Restart();

  std::vector<HybridWorker> ranks = engine();
  const Hit hit = ranks[0].client().Lookup(PromptKeys(1, 30)).get();
  ASSERT_EQ(hit.chunks, 20);
  EXPECT_EQ(Holdings().objects(), 2 * (20 + 3) + 20);
  for (HybridWorker& rank : ranks) {
    HybridWorker::Tables tables = rank.Consecutive(30, 20);
    EXPECT_OK(rank.Load(keys, tables, hit.lease).status);
    std::fill_n(tables[1].begin(), 17, 0);
    EXPECT_OK(rank.Verify(keys, tables));
  }
}

// Failure cases 5 and 6.
TEST_P(TiersBelow, AnotherTenantRevisionDtypeSplitAdapterOrImageMisses) {
  StartWithTier();
  const std::vector<int32_t> tokens(128, 7);
  const KeyScope scope{.adapter = "a1", .media = {{0, "cat"}}};
  const std::vector<Key> keys = KeysFromTokens(tokens, 16, scope);
  NewWorker().Store(keys);
  Restart();

  for (const Worker::Edit& change : std::vector<Worker::Edit>{
           [](auto& options) { options.tenant = "b"; },
           [](auto& options) { options.name_space.revision = "2"; },
           [](auto& options) { options.layout->layers[0].dtype.name = "float16"; }}) {
    EXPECT_EQ(NewWorker(kSmallModel, 64, change).HitChunks(keys), 0);
  }
  const auto half = [](uint32_t rank) {
    return [rank](ClientOptions& options) {
      options.name_space.ranks = 2;
      options.instance = "engine";
      options.rank = rank;
    };
  };
  const Worker first_half = NewWorker(kSmallModel, 64, half(0));
  EXPECT_EQ(NewWorker(kSmallModel, 64, half(1)).HitChunks(keys), 0);
  Worker worker = NewWorker();
  EXPECT_EQ(worker.HitChunks(KeysFromTokens(tokens, 16, {.adapter = "a2", .media = scope.media})),
            0);
  EXPECT_EQ(worker.HitChunks(KeysFromTokens(tokens, 16, {.adapter = "a1", .media = {{0, "dog"}}})),
            0);
  EXPECT_EQ(Holdings().objects(), 0);
  EXPECT_EQ(worker.Restore(keys), 8);
}

// Failure case 30.
TEST_P(TiersBelow, NothingOfANamespaceThatWasPurgedAmidStoresReturnsAfterARestart) {
  StartWithTier("64MiB");
  uint64_t before = 0;
  uint64_t after = 0;
  std::atomic<uint64_t> ended = 0;
  {
    NewWorkerOf("", "other").Store(PromptKeys(0, 8));
    Worker worker = NewWorker();
    std::atomic<bool> stop = false;
    auto stores = InBackground([&] {
      for (; !stop && ended < 1000; ++ended) worker.Store(PromptKeys(ended, 2));
    });
    ASSERT_TRUE(Eventually([&] { return ended > 20 && TierState().written_bytes() > 256 * kKiB; }));
    before = ended;
    EXPECT_EQ(Cli({"purge", "--yes", "pretend"}).code, 0);
    after = ended + 1;
    stop = true;
    stores.get();
    worker.Store(PromptKeys(after, 2));
    EXPECT_EQ(worker.HitChunks(PromptKeys(0, 2)), 0);
  }
  Restart();
  Worker worker = NewWorker();
  for (uint64_t prompt = 0; prompt < before; ++prompt)
    ASSERT_EQ(worker.HitChunks(PromptKeys(prompt, 2)), 0);
  EXPECT_EQ(worker.Restore(PromptKeys(after, 2)), 2);
  EXPECT_EQ(NewWorkerOf("", "other").Restore(PromptKeys(0, 8)), 8);
}

TEST_P(TiersBelow, WhatOnlyATierHoldsCanBePurged) {
  StartWithTier();
  const std::vector<Key> keys = PromptKeys(1, 4);
  for (const char* tenant : {"a", "b", "c"}) NewWorkerOf(tenant).Store(keys);
  std::string id;
  for (const Json& listed : CliJson({"namespaces"}).at("namespaces").get<std::vector<Json>>()) {
    if (listed["tenant"] == "a") id = listed["id"];
  }
  Restart();
  EXPECT_EQ(Cli({"purge", "--yes", id}).code, 0);
  EXPECT_EQ(Cli({"purge", "--yes", "--tenant", "b"}).code, 0);
  EXPECT_EQ(NewWorkerOf("a").HitChunks(keys) + NewWorkerOf("b").HitChunks(keys), 0);
  EXPECT_EQ(NewWorkerOf("c").Restore(keys), 4);
  EXPECT_EQ(Cli({"purge", "--yes", "--all"}).code, 0);
  EXPECT_EQ(NewWorkerOf("c").HitChunks(keys), 0);
}

class TiersDaemon : public LowerTierTest {};
ON_THE_HOST(TiersDaemon);

TEST_P(TiersDaemon, AHundredKillsAmidWritesLoadNoWrongByteAndLoseNothingFlushed) {
  StartDaemon("4MiB", "disk: {path: disk, size: 64MiB}");
  std::mt19937 random(1);
  uint64_t next = 1;
  uint64_t restored = 0;
  for (int kill = 0; kill < 100; ++kill) {
    Worker worker = NewWorker();
    const uint64_t safe = next++;
    worker.Store(PromptKeys(safe, 4));
    Must(Admin().Stream(&client::Admin::Stub::Flush, {},
                        [](const auto& /*progress*/) { return true; }));
    auto stores = InBackground([&] {
      const Ids blocks = Range(0, 8);
      for (bool alive = true; alive && next < safe + 100; ++next) {
        const std::vector<Key> keys = PromptKeys(next, 8);
        Must(worker.Fill(keys, blocks));
        alive =
            worker.client().Store({.keys = keys, .addresses = {Blocks{blocks}}}).Wait().status.ok();
      }
    });
    absl::SleepFor(absl::Microseconds(random() % 30'000));
    daemon().process().Signal(SIGKILL);
    stores.get();
    worker.Detach();
    Restart(SIGKILL);

    worker.Attach(socket());
    ASSERT_EQ(worker.Restore(PromptKeys(safe, 4)), 4) << kill;
    for (uint64_t prompt = safe + 1; prompt < next; ++prompt)
      restored += worker.Restore(PromptKeys(prompt, 8));
  }
  EXPECT_GT(restored, 100);
}

// Failure case 28; tests/tiers has the full disk.
TEST_P(TiersDaemon, DamageOnDiskIsCountedOnceAndThenAShorterHit) {
  constexpr size_t kRecord = 16 * kKiB;  // A block of kSmallModel.
  struct Damage {
    void (*apply)(std::string& data, size_t chunk_5);
    uint32_t hit;
    uint64_t failures;
  };
  const std::array damages = {
      Damage{[](std::string& data, size_t at) { data[at] ^= 1; }, 5, 1},
      Damage{[](std::string& data, size_t at) { data.replace(at + 4096, 4096, 4096, 0); }, 5, 1},
      Damage{[](std::string& data, size_t at) {
               std::swap_ranges(&data[at - kRecord], &data[at], &data[at]);
             },
             4, 2},
      Damage{[](std::string& data, size_t /*at*/) { data.clear(); }, 0, 1}};
  StartDaemon("16MiB", "disk: {path: disk, size: 16MiB}");
  for (uint64_t prompt = 0; prompt < damages.size(); ++prompt) {
    const Damage& damage = damages.at(prompt);
    const std::vector<Key> keys = PromptKeys(prompt, 8);
    std::string sample(64, '\0');
    Worker worker = NewWorker();
    worker.Store(keys);
    Must(worker.kv().memory().Read(5 * kSmallModel.page_bytes(),
                                   std::as_writable_bytes(std::span(sample))));
    worker.Detach();
    Restart();
    for (const auto& entry : std::filesystem::directory_iterator(daemon().folder() / "disk")) {
      std::ifstream file(entry.path(), std::ios::binary);
      std::string data(std::istreambuf_iterator<char>(file), {});
      const size_t at = data.find(sample);
      if (at == std::string::npos) continue;
      damage.apply(data, at);
      std::ofstream(entry.path(), std::ios::binary) << data;
    }
    worker.Attach(socket());
    for (int attempt = 0; attempt < 3; ++attempt) EXPECT_EQ(worker.Restore(keys), damage.hit);
    EXPECT_EQ(TierState().failures(), damage.failures) << prompt;
    if (damage.hit > 0) {
      EXPECT_THAT(Cli({"status"}), Exits(0, "is damaged"));
    }
    worker.Store(keys);
    worker.Detach();
    Restart();
    EXPECT_EQ(NewWorker().Restore(keys), 8);
  }
}

TEST_P(TiersDaemon, AFolderInUseAndBadTierSettingsAreRefused) {
  StartDaemon("16MiB", kOnDisk);
  const auto second = [this](const std::string& flags) {
    return RunScript(
        R"(cd "$1"; exec kvdepotd --socket second.sock --host-pool-size 1MiB )" + flags,
        {daemon().folder()});
  };
  EXPECT_THAT(second("--disk-path disk --disk-size 256MiB"), Exits(1, "another"));
  EXPECT_THAT(second("--disk-path disk"), Exits(2, "set disk.size too"));
  EXPECT_THAT(second("--disk-path d --disk-size 100"), Exits(2, "with its unit"));
  EXPECT_THAT(second("--cluster-addresses a:b:c"), Exits(2, "--cluster-addresses: "));
}

TEST_P(TiersDaemon, AWorkerHitsWhatAnotherMachinesStoredThroughAReshardAndAFailover) {
  PrivateCluster cluster;
  const std::string settings =
      fmt::format("cluster.addresses: [{}]\n", absl::StrJoin(cluster.addresses(), ", "));
  StartDaemon("16MiB", settings);
  Worker worker = NewWorker();
  for (uint64_t prompt = 0; prompt < 5; ++prompt) worker.Store(PromptKeys(prompt, 32));
  Flush();
  Peer peer(settings);
  EXPECT_EQ(peer.worker.Restore(PromptKeys(0, 40)), 32);
  cluster.Reshard(0, 1, [&] { EXPECT_EQ(peer.worker.Restore(PromptKeys(1, 32)), 32); });
  EXPECT_EQ(peer.worker.Restore(PromptKeys(2, 32)), 32);

  cluster.KillPrimary(1);
  EXPECT_LE(peer.worker.Restore(PromptKeys(3, 32)), 32);
  cluster.AwaitFailover(1);
  EXPECT_TRUE(
      Eventually([&] { return peer.worker.Restore(PromptKeys(4, 32)) == 32; }, absl::Minutes(1)));
}

// Failure case 30.
TEST_P(TiersDaemon, WhatAnotherDaemonStillHoldsCannotUndoAPurge) {
  StartDaemon("16MiB", OnCluster());
  Worker worker = NewWorker();
  Peer peer(OnCluster() + kOnDisk);
  peer.worker.Store(PromptKeys(1, 8));
  peer.worker.Detach();
  peer.daemon->process().Signal(SIGTERM);
  peer.daemon->process().Wait(absl::Minutes(1));
  Must(peer.daemon->Start());
  peer.worker.Attach(peer.daemon->socket());
  peer.worker.Store(PromptKeys(2, 8));
  EXPECT_EQ(peer.Cli("flush").code, 0);
  worker.Store(PromptKeys(3, 8));
  Flush();

  EXPECT_EQ(Cli({"purge", "--all", "--yes"}).code, 0);
  EXPECT_EQ(peer.worker.HitChunks(PromptKeys(3, 8)), 0);
  EXPECT_EQ(peer.Cli("flush").code, 0);
  EXPECT_EQ(peer.worker.HitChunks(PromptKeys(1, 8)) + peer.worker.HitChunks(PromptKeys(2, 8)), 0);
  peer.worker.Store(PromptKeys(4, 8));
  EXPECT_EQ(peer.Cli("flush").code, 0);
  for (const uint64_t prompt : {1, 2, 3}) EXPECT_EQ(worker.HitChunks(PromptKeys(prompt, 8)), 0);
  EXPECT_EQ(worker.Restore(PromptKeys(4, 8)), 8);
}

// Failure case 29.
TEST_P(TiersDaemon, AStalledClusterIsLeftOutAndMemoryStaysFlat) {
  StartDaemon("16MiB", OnCluster() + "fetch_timeout: 1m");
  Worker worker = NewWorker();
  uint64_t prompt = 0;
  const auto work = [&](int requests) {
    for (int i = 0; i < requests; ++i) {
      worker.Store(PromptKeys(++prompt, 16));
      ASSERT_EQ(worker.HitChunks(PromptKeys(prompt, 20)), 16);
    }
    EXPECT_EQ(worker.Restore(PromptKeys(prompt, 20)), 16);
  };
  work(100);
  const uint64_t resident = ResidentBytes(daemon().process().pid());

  server_->process().Signal(SIGSTOP);
  work(1000);
  EXPECT_FALSE(TierState().reachable());
  const uint64_t resident_after = ResidentBytes(daemon().process().pid());
  EXPECT_TRUE(Eventually([&] { return TierState().dropped_objects() > 0; }));
  EXPECT_THAT(Cli({"flush"}), Exits(1, "the cluster tier: not all could be written"));
  EXPECT_THAT(Cli({"status"}), Exits(0, "cluster    DOWN"));

  server_->process().Signal(SIGCONT);
  ASSERT_TRUE(Eventually([&] { return TierState().reachable(); }, absl::Minutes(1)));
  Flush();
  EXPECT_EQ(Peer(OnCluster()).worker.Restore(PromptKeys(prompt, 16)), 16);
  SKIP_UNDER_SANITIZER("it keeps freed memory, so only the other checks were made");
  EXPECT_LT(resident_after, resident + 16 * kMiB);
}

// Failure case 29. Only a miss asks the cluster, and so finds that it has stalled.
// Failure case 61. TiersDeadlinePool checks the queue by itself.
TEST_P(TiersDaemon, ALookupBehindSlowOnesGetsWhatIsInMemoryAndLeavesNoLease) {
  StartDaemon("16MiB", OnCluster() + "cluster.timeout: 5s\nfetch_timeout: 1m");
  Worker hasty = NewWorker(kSmallModel, 64, [](ClientOptions& options) {
    options.lookup_timeout = std::chrono::seconds(2);
  });
  Worker patient = NewWorker(kSmallModel, 64, [](ClientOptions& options) {
    options.lookup_timeout = std::chrono::minutes(1);
  });
  hasty.Store(PromptKeys(0, 19));
  Flush();
  server_->process().Signal(SIGSTOP);
  std::vector<std::future<Hit>> slow;
  for (int prompt = 1; prompt <= 32; ++prompt) {
    slow.push_back(patient.client().Lookup(PromptKeys(prompt, 20)));
  }
  EXPECT_EQ(hasty.Restore(PromptKeys(0, 20)), 19);
  server_->process().Signal(SIGCONT);
  for (std::future<Hit>& lookup : slow) EXPECT_OK(lookup.get().status);
  EXPECT_EQ(Holdings().leases(), 0);
}

TEST_P(TiersDaemon, AHostHitNeverWaitsForAStalledCluster) {
  StartDaemon("16MiB", OnCluster() + "cluster.timeout: 5s\nfetch_timeout: 1m");
  Worker worker = NewWorker();
  worker.Store(PromptKeys(1, 16));
  Flush();
  server_->process().Signal(SIGSTOP);
  const auto asked_in_vain = testing::HasSubstr("a lookup got no answer in time");
  for (int i = 0; i < 10; ++i) ASSERT_EQ(worker.Restore(PromptKeys(1, 16)), 16);
  EXPECT_THAT(daemon().process().errors(), testing::Not(asked_in_vain));
  EXPECT_EQ(worker.HitChunks(PromptKeys(2, 16)), 0);
  EXPECT_THAT(daemon().process().errors(), asked_in_vain);
  server_->process().Signal(SIGCONT);
}

TEST_P(TiersDaemon, AClusterThatIsDownOrHasLostAllCostsOnlyItsOwnObjects) {
  const std::string settings = OnCluster() + kOnDisk;
  server_->Kill();
  StartDaemon("16MiB", settings);
  NewWorker().Store(PromptKeys(1, 8));
  EXPECT_THAT(Cli({"doctor"}).output, testing::ContainsRegex("cluster tier +failed"));
  EXPECT_THAT(Cli({"purge", "--tenant", "other", "--yes"}),
              Exits(1, "the others are purged, so purge again"));
  Restart();
  Worker worker = NewWorker();
  EXPECT_EQ(worker.Restore(PromptKeys(1, 8)), 8);

  for (const uint64_t prompt : {2, 3}) {
    Must(server_->Restart());
    ASSERT_TRUE(Eventually([&] { return Cli({"flush"}).code == 0; }, absl::Minutes(1)));
    worker.Store(PromptKeys(prompt, 8));
    Flush();
    EXPECT_EQ(Peer(OnCluster()).worker.Restore(PromptKeys(prompt, 8)), 8);
    EXPECT_EQ(worker.Restore(PromptKeys(prompt - 1, 8)), 8);
  }
}

}  // namespace
}  // namespace kvdepot::test
