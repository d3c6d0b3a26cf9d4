// Each reason for a miss, provoked alone; `kvdepot explain`; and what the hits save.

#include <absl/time/clock.h>

#include "tests/support/hybrid_worker.h"
#include "tests/support/lower_tier_test.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;
using testing::Not;
using Reasons = std::map<std::string, uint64_t>;

class CliMisses : public LowerTierTest {
 protected:
  // Looks the keys up, and returns the chunks that missed by reason. The daemon's counters and its
  // story of the request must agree on them.
  Reasons Missed(Client& client, std::span<const Key> keys, LookupOptions options = {}) {
    const v1::Counters before = Status().counters();
    options.request_id = fmt::format("request-{}.", ++requests_);
    const Hit hit = client.Lookup(keys, options).get();
    client.Release(hit.lease);

    const v1::Counters after = Status().counters();
    Reasons counted;
    uint64_t tokens = after.hit_tokens();
    for (int i = 0; i < after.misses_size(); ++i) {
      const uint64_t more = after.misses(i).tokens() - before.misses(i).tokens();
      if (more > 0) counted[after.misses(i).reason()] = more / client.chunk_tokens();
      tokens += after.misses(i).tokens();
    }
    EXPECT_EQ(tokens, after.lookup_tokens());

    Reasons told;
    const Json story = CliJson({"explain", options.request_id})["lookups"].at(0);
    for (const Json& miss : story["misses"]) {
      told[miss["reason"]] += miss["tokens"].get<uint64_t>() / client.chunk_tokens();
    }
    EXPECT_EQ(told, counted);
    return counted;
  }

  Result ExplainLast() const { return Cli({"explain", fmt::format("request-{}.", requests_)}); }

  // Leaves the first prompt only in the lower tier.
  void Demote(Worker& worker, std::span<const Key> keys) {
    worker.Store(keys);
    Flush();
    worker.Store(PromptKeys(99, 64));
    Flush();
  }

 private:
  int requests_ = 0;
};
ON_THE_HOST(CliMisses);

TEST_P(CliMisses, ANewPromptWasNeverSeenAndSoIsWhatFollowsAnEvictedOne) {
  StartDaemon("1MiB", "host_pool.eviction: lru");
  Worker worker = NewWorker();
  EXPECT_EQ(Missed(worker.client(), PromptKeys(1, 30)), (Reasons{{"never_seen", 30}}));
  worker.Store(PromptKeys(1, 30));
  EXPECT_EQ(Missed(worker.client(), PromptKeys(1, 30)), Reasons());
  worker.Store(PromptKeys(2, 54));
  EXPECT_EQ(Missed(worker.client(), PromptKeys(1, 30)), (Reasons{{"evicted", 20}}));
  EXPECT_EQ(Missed(worker.client(), PromptKeys(1, 37)),
            (Reasons{{"evicted", 20}, {"never_seen", 7}}));
  EXPECT_THAT(ExplainLast().output,
              testing::ContainsRegex(
                  "160 tokens hit in the host tier\n +320 tokens missed, evicted [0-9]+s earlier"));
  EXPECT_THAT(Cli({"status"}), Exits(0, "misses     640 tokens evicted (31.5%)"));
}

TEST_P(CliMisses, WhatFoundNoRoomWasShedOrDeclined) {
  StartDaemon("1MiB", "tenants: {default: {}, small: {quota: 128KiB}}");
  Worker small = NewWorkerOf("small");
  small.Store(PromptKeys(1, 20));
  EXPECT_EQ(Missed(small.client(), PromptKeys(1, 20)), (Reasons{{"shed", 12}}));

  Worker worker = NewWorker();
  for (uint64_t request = 0; request < 1000; ++request) {
    const std::vector<Key> keys = PromptKeys(100 + request % 12, 8);
    if (worker.HitChunks(keys) > 0 || worker.Store(keys).skipped_objects < 8) continue;
    EXPECT_EQ(Missed(worker.client(), keys), (Reasons{{"declined", 8}}));
    return;
  }
  FAIL() << "no store was declined";
}

TEST_P(CliMisses, WhatAnOperatorTookWasPurgedOrDrained) {
  StartDaemon("1MiB", std::string(kOnDisk) + "host_pool.eviction: lru");
  Worker worker = NewWorker();
  Demote(worker, PromptKeys(1, 8));
  ASSERT_THAT(Cli({"purge", "pretend", "--yes"}), Exits(0, ""));
  EXPECT_EQ(Missed(worker.client(), PromptKeys(1, 8)), (Reasons{{"purged", 8}}));
  EXPECT_EQ(Missed(worker.client(), PromptKeys(99, 66)),
            (Reasons{{"purged", 64}, {"never_seen", 2}}));
  ASSERT_THAT(Cli({"drain"}), Exits(0, ""));
  EXPECT_EQ(Missed(worker.client(), PromptKeys(1, 8)), (Reasons{{"drained", 8}}));
}

TEST_P(CliMisses, WhatIsTooOldHasExpiredInEveryTier) {
  StartDaemon("16MiB", "max_age: 3s");
  for (const std::string& tier : {std::string(), std::string(kOnDisk), OnCluster()}) {
    RestartWith(tier + "max_age: 3s");
    NewWorker().Store(PromptKeys(1, 8));
    const absl::Time stored = absl::Now();
    if (!tier.empty()) Restart();
    absl::SleepFor(stored + absl::Seconds(3) - absl::Now());
    EXPECT_EQ(Missed(NewWorker().client(), PromptKeys(1, 8)), (Reasons{{"expired", 8}})) << tier;
  }
}

TEST_P(CliMisses, ATierIsTooSlowOrDown) {
  StartDaemon("1MiB", OnCluster() + "host_pool.eviction: lru");
  Worker worker = NewWorker();
  Demote(worker, PromptKeys(1, 8));
  Must(server_->Call({"CLIENT", "PAUSE", "600", "WRITE"}));  // A read renews its key, and so waits.
  EXPECT_EQ(Missed(worker.client(), PromptKeys(1, 8), {.prefill_tokens_per_second = 1e6}),
            (Reasons{{"tier_slow", 8}}));
  server_->Kill();
  EXPECT_EQ(Missed(worker.client(), PromptKeys(1, 8)), (Reasons{{"tier_down", 8}}));
}

TEST_P(CliMisses, ARankIsAbsentOrAWindowIsMissing) {
  StartDaemon();
  Worker rank = NewWorker(kSmallModel, 64, [](ClientOptions& options) {
    options.name_space.ranks = 2;
    options.instance = "engine";
  });
  EXPECT_EQ(Missed(rank.client(), PromptKeys(1, 5)), (Reasons{{"rank_absent", 5}}));

  RestartWith(kOnDisk);  // A tier keeps only the window at a prompt's end.
  const std::vector<GroupShape> groups = {{}, {.window = 32}};
  HybridWorker(backend(), groups, 16, socket()).Store(PromptKeys(2, 10));
  Restart();
  HybridWorker hybrid(backend(), groups, 16, socket());
  EXPECT_EQ(Missed(hybrid.client(), PromptKeys(2, 6)), (Reasons{{"window_missing", 6}}));
}

TEST_P(CliMisses, AnotherIdentityIsNamedByItsOptionsButNeverAcrossTenants) {
  StartDaemon();
  NewWorker().Store(PromptKeys(1, 8));
  Worker newer = NewWorker(kSmallModel, 64,
                           [](ClientOptions& options) { options.name_space.revision = "newer"; });
  EXPECT_EQ(Missed(newer.client(), PromptKeys(1, 8)), (Reasons{{"other_identity", 8}}));
  EXPECT_THAT(ExplainLast(), Exits(0, "revision is newer here, and "));
  EXPECT_EQ(Missed(newer.client(), PromptKeys(2, 8)), (Reasons{{"never_seen", 8}}));

  EXPECT_EQ(Missed(NewWorker(kTinyModel).client(), PromptKeys(1, 8)),
            (Reasons{{"other_identity", 8}}));
  EXPECT_THAT(ExplainLast(), Exits(0, " layout is "));
  EXPECT_EQ(Missed(NewWorkerOf("stranger", "pretend", kTinyModel).client(), PromptKeys(1, 8)),
            (Reasons{{"never_seen", 8}}));
}

TEST_P(CliMisses, ExplainKeepsTenantsApartAndIsBounded) {
  StartDaemon();
  const std::string odd = "id\x1b[2J\xff";
  Worker first = NewWorkerOf("first");
  Worker second = NewWorkerOf("second");
  first.client().Lookup(PromptKeys(1, 3), {.request_id = "chatcmpl-same-01"}).get();
  second.client().Lookup(PromptKeys(1, 5), {.request_id = "chatcmpl-same-02"}).get();
  first.client().Lookup(PromptKeys(1, 3), {.request_id = odd + std::string(5000, 'x')}).get();

  EXPECT_THAT(Cli({"explain", "same"}), Exits(2, "name one with --tenant"));
  const Result story = Cli({"explain", "same", "--tenant", "second"});
  EXPECT_THAT(story, Exits(0, "80 tokens missed, never_seen"));
  EXPECT_THAT(story.output, Not(HasSubstr("first")));
  EXPECT_THAT(Cli({"explain", "same-01", "--tenant", "second"}),
              Exits(1, "no request among the last 1 "));
  EXPECT_THAT(Cli({"explain", odd}), Exits(0, R"(request "id\x1b[2J)"));
  EXPECT_THAT(Cli({"explain", ""}), Exits(2, "is empty"));

  for (int i = 0; i < 200; ++i)
    second.client().Lookup(PromptKeys(1, 1), {.request_id = "many"}).get();
  EXPECT_THAT(Cli({"explain", "same-02"}), Exits(1, "no request among the last 64 "));
  EXPECT_THAT(Cli({"explain", "many"}), Exits(0, "44 lookups before these fit too"));
}

TEST_P(CliMisses, OnlyAHitThatIsLoadedSavesTimeAndLabelsAreBounded) {
  StartDaemon();
  Worker worker = NewWorker();
  const std::vector<Key> keys = PromptKeys(1, 10);
  const Ids blocks = Range(0, 10);
  worker.Store(keys);
  const LookupOptions options{.prefill_tokens_per_second = 320, .prefills = 7, .request_id = "id"};
  worker.client().Release(worker.client().Lookup(keys, options).get().lease);
  EXPECT_THAT(Cli({"explain", "id"}), Exits(0, "has not been loaded"));
  const uint64_t lease = worker.client().Lookup(keys, options).get().lease;
  for (const bool keep : {true, false}) {
    Must(
        worker.client()
            .Load({.keys = keys, .addresses = {Blocks{blocks}}, .lease = lease, .keep_lease = keep})
            .Wait()
            .status);
  }
  EXPECT_THAT(Cli({"explain", "id"}), Exits(0, "saved 500 ms of prefill"));
  EXPECT_EQ(Status().models(0).saved_prefill_ms(), 500);

  for (int i = 0; i < 110; ++i) NewWorkerOf("", std::to_string(i), kTinyModel, 1).HitChunks(keys);
  const v1::GetStatusResponse status = Status();
  EXPECT_EQ(status.models_size(), 101);
  EXPECT_EQ(status.models(0).model(), "");
  EXPECT_EQ(status.models(0).lookup_tokens(), 11 * 160);
}

TEST_P(CliMisses, TheNeverHitWarningNamesTheReasonAndSparesAnEngineThatHitsItsOwnCache) {
  StartDaemon("1MiB", "host_pool.eviction: lru");
  Worker worker = NewWorker();
  worker.client().Lookup({}, {.request_id = "repeat", .first_chunk = 8}).get();
  for (uint64_t prompt = 1; prompt <= 20; ++prompt) {
    worker.HitChunks(PromptKeys(prompt, 8));
    worker.Store(PromptKeys(prompt, 8));
  }
  EXPECT_THAT(Cli({"status"}).output, Not(HasSubstr("never been hit")));
  for (uint64_t prompt = 1; prompt <= 8; ++prompt) worker.HitChunks(PromptKeys(prompt, 8));
  EXPECT_THAT(Cli({"status"}), Exits(0, "never been hit; its misses are often evicted"));
}

}  // namespace
}  // namespace kvdepot::test
