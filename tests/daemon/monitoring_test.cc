// Events, metrics, probes and logs.

#include <absl/synchronization/notification.h>

#include <set>

#include "common/hash.h"
#include "tests/support/operator_test.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using testing::HasSubstr;
using testing::Not;

class CliMonitoring : public OperatorTest {
 protected:
  std::string Get(const std::string& path) const {
    return RunScript(R"(curl -sS --noproxy 127.0.0.1 -w %{http_code} "http://$1")",
                     {Status().metrics_address() + path})
        .output;
  }
};
ON_THE_HOST(CliMonitoring);

TEST_P(CliMonitoring, ARouterThatFollowsTheEventsKnowsWhatIsCached) {
  StartDaemon("1MiB");
  Worker worker = NewWorker();
  worker.Store(PromptKeys(0, 24));
  const auto events =
      StartProgram({"kvdepot", "--socket", socket(), "events", "--cached", "--json"});
  ASSERT_TRUE(Eventually([&] { return std::ranges::count(events->output(), '\n') == 24; }));
  const auto mirror = [&] {
    std::map<std::string, Json> cached;
    const std::string output = events->output();
    for (const Json& event : JsonLines(output.substr(0, output.rfind('\n')))) {
      if (event["kind"] == "stored") cached[event["key"]] = event;
      if (event["kind"] == "evicted") cached.erase(event["key"]);
      if (event["kind"] == "purged") cached.clear();
    }
    return cached;
  };

  for (uint64_t prompt = 1; prompt < 4; ++prompt) worker.Store(PromptKeys(prompt, 24));
  const size_t expected = 96 + Status().counters().evicted_objects();
  ASSERT_TRUE(Eventually(
      [&] { return std::cmp_equal(std::ranges::count(events->output(), '\n'), expected); }));
  const std::map<std::string, Json> cached = mirror();
  EXPECT_EQ(cached.size(), 64);
  for (uint64_t prompt = 0; prompt < 4; ++prompt) {
    const std::vector<Key> keys = PromptKeys(prompt, 24);
    const uint32_t hit = worker.HitChunks(keys);
    for (uint32_t chunk = 0; chunk < keys.size(); ++chunk) {
      const auto found = cached.find(HexOf(keys[chunk]));
      ASSERT_EQ(found != cached.end(), chunk < hit);
      if (chunk >= hit) continue;
      EXPECT_EQ(found->second["position"], chunk);
      EXPECT_EQ(found->second["parent_key"], chunk == 0 ? "" : HexOf(keys[chunk - 1]));
    }
  }
  EXPECT_THAT(Cli({"events", "--cached", "--count", "1"}), Exits(0, "stored   namespace "));
  EXPECT_EQ(Cli({"purge", "--all", "--yes"}).code, 0);
  EXPECT_TRUE(Eventually([&] { return mirror().empty(); }));
}

TEST_P(CliMonitoring, AReaderThatStallsHoldsUpNobodyAndIsToldWhatItLost) {
  constexpr size_t kChunks = 8192;
  StartDaemon("4MiB");
  Worker worker = NewWorker(kTinyModel, kChunks);
  absl::Notification subscribed;
  absl::Notification go_on;
  std::atomic<uint64_t> happened = UINT64_MAX;
  uint64_t lost = 0;
  uint64_t received = 0;
  auto reader = InBackground([&] {
    return Admin().Stream(
        &client::Admin::Stub::WatchEvents, {},
        [&](const v1::WatchEventsResponse& batch) {
          if (!subscribed.HasBeenNotified()) subscribed.Notify();
          go_on.WaitForNotification();
          lost += batch.lost_events();
          received += batch.events_size();
          return lost + received < happened;
        },
        std::chrono::minutes(2));
  });
  subscribed.WaitForNotification();
  for (uint64_t prompt = 0; prompt < 12; ++prompt) {
    EXPECT_EQ(worker.Store(PromptKeys(prompt, kChunks)).stored_objects, kChunks);
  }
  happened = 12 * kChunks + Status().counters().evicted_objects();
  go_on.Notify();
  EXPECT_OK(reader.get());
  EXPECT_GT(lost, 0);
  EXPECT_EQ(lost + received, happened);
}

TEST_P(CliMonitoring, MetricsCountWhatHappenedAndLabelsStayText) {
  StartDaemon("1MiB", "tcp.metrics: 0");
  Worker worker = NewWorkerOf("chat", "a\"}\nmodel");
  worker.Store(PromptKeys(1, 16));
  worker.Store(PromptKeys(2, 64));
  worker.Restore(PromptKeys(2, 8));
  worker.HitChunks(PromptKeys(3, 24));
  EXPECT_EQ(Cli({"quota", "a\"b\n", "2MiB", "--unlisted"}).code, 0);

  const std::string page = Get("/metrics");
  for (const char* line :
       {"lookup_tokens_total 512", R"(hit_tokens_total{tier="host"} 128)",
        R"(transfer_bytes_total{operation="load"} 131072)",
        R"(transfer_bytes_total{operation="store"} 1310720)",
        R"(operation_seconds_count{operation="lookup"} 2)",
        R"(operation_seconds_bucket{operation="store",le="+Inf"} 2)", "evicted_objects_total 16",
        "shed_objects_total 0", "leases 0", R"(tier_used_bytes{tier="host"} 1048576)",
        R"(tenant_quota_bytes{tenant="a\"b\n"} 2097152)", "workers 1",
        R"(missed_tokens_total{reason="never_seen"} 384)",
        R"(model_hit_tokens_total{model="a\"}\nmodel",tenant="chat",tier="host"} 128)"}) {
    EXPECT_THAT(page, HasSubstr(fmt::format("\nkvdepot_{}\n", line)));
  }
  EXPECT_THAT(page, Not(HasSubstr("\nmodel")));
}

TEST_P(CliMonitoring, ADrainedDaemonIsAliveButNotReady) {
  StartDaemon("1MiB", "tcp.metrics: 0");
  EXPECT_EQ(Get("/livez") + Get("/readyz"), "alive\n200ready\n200");
  EXPECT_EQ(Cli({"drain"}).code, 0);
  EXPECT_EQ(Get("/livez") + Get("/readyz"), "alive\n200draining\n503");
  EXPECT_THAT(Get("/"), HasSubstr("404"));
}

TEST_P(CliMonitoring, AJsonLogHasOneObjectALine) {
  StartDaemon("4MiB", "log: {format: json, level: debug}");
  NewWorkerOf("", "say \"hi\"\n\\").Store(PromptKeys(1, 1));
  const std::string log = daemon().process().errors();
  std::set<std::string> levels;
  std::string messages;
  for (const Json& line : JsonLines(log.substr(0, log.rfind('\n')))) {
    EXPECT_THAT(line["time"].get<std::string>(), testing::MatchesRegex("[-0-9]{10}T[:.0-9]{12}Z"));
    levels.insert(line["level"].get<std::string>());
    messages += line["message"].get<std::string>();
  }
  EXPECT_THAT(levels, testing::ElementsAre("debug", "info"));
  EXPECT_THAT(messages, HasSubstr(R"("say \"hi\"\n\\")"));
}

}  // namespace
}  // namespace kvdepot::test
