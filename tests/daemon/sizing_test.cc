// kvdepot sizing and trace, against what daemons of those sizes really hit.

#include <fstream>
#include <random>

#include "tests/support/operator_test.h"

namespace kvdepot::test {
namespace {

class TiersSizing : public OperatorTest {
 protected:
  // As an engine does it: the keys beyond the prompt are the answer.
  void Serve(Worker& worker, std::span<const Key> keys, size_t prompt_chunks) {
    const uint32_t hit = worker.HitChunks(keys.first(prompt_chunks));
    const Ids blocks = Range(0, keys.size() - hit);
    Must(worker.client()
             .Store({.keys = keys, .first_chunk = hit, .addresses = {Blocks{blocks}}})
             .Wait()
             .status);
  }
  double HitRate() const {
    const v1::Counters counters = Status().counters();
    return static_cast<double>(counters.hit_tokens()) /
           static_cast<double>(counters.lookup_tokens());
  }
};
ON_THE_HOST(TiersSizing);

TEST_P(TiersSizing, ItForetellsTheHitRatesOfOtherPoolsFromASampleOfChats) {
  std::vector<double> real;
  Json sizing;
  for (const char* const pool : {"8MiB", "16MiB", "32MiB"}) {  // The sample has one chunk in four.
    StartDaemon(pool, "host_pool.eviction: lru");
    EXPECT_THAT(Cli({"sizing"}), Exits(1, "send it traffic first"));
    Worker worker = NewWorker(kSmallModel, 128);
    std::mt19937 random(1);
    std::vector<size_t> turns(400);
    for (size_t request = 0; request < 700; ++request) {
      const size_t chat = request / 4 + random() % 48;
      // Half of what a turn adds is the answer, which is stored but never looked up.
      const size_t chunks = 12 * std::min<size_t>(++turns[chat], 10);
      Serve(worker, PromptKeys(chat, chunks), chunks - 6);
    }
    real.push_back(HitRate());
    if (pool != std::string("16MiB")) continue;
    sizing = CliJson({"sizing"});
    EXPECT_THAT(Cli({"sizing"}).output,
                testing::ContainsRegex(R"(16 MiB +[0-9.]+% +\[#+\.+\] +now)"));
  }
  ASSERT_GT(real[2], real[0] + 0.3);
  for (size_t i = 0; i < real.size(); ++i) {
    const Json& point = sizing["points"].at(i + 1);
    EXPECT_NEAR(point["hit_tokens"].get<double>() / sizing["lookup_tokens"].get<double>(), real[i],
                0.05);
  }
}

TEST_P(TiersSizing, ATraceReplaysToTheDaemonsHitRateAndShowsNoKey) {
  StartDaemon("1MiB", "host_pool.eviction: lru");
  Worker other = NewWorkerOf("", "other");
  Worker worker = NewWorker();
  const auto record = [&](const char* model, const char* count) {
    return StartProgram({"kvdepot", "--socket", socket(), "trace", model, "--count", count});
  };
  const auto recorder = record("pretend", "100000");
  const auto second = record("pretend", "1");
  ASSERT_TRUE(Eventually([&] {
    worker.HitChunks(PromptKeys(1000, 1));
    return !recorder->output().empty() && second->Wait({});
  }));
  EXPECT_NE(JsonLines(recorder->output())[0]["hash_ids"],
            JsonLines(second->output())[0]["hash_ids"]);

  std::mt19937 random(1);
  for (int request = 0; request < 200; ++request) {
    Serve(worker, PromptKeys(random() % 16, 8), 8);
    other.HitChunks(PromptKeys(1, 3));
  }
  const v1::ModelTotals totals = Status().models(1);
  const auto tokens_in_trace = [&] {
    const std::string text = recorder->output();
    uint64_t tokens = 0;
    for (const Json& line : JsonLines(text.substr(0, text.rfind('\n') + 1))) {
      if (line["input_length"] != 16) tokens += line["input_length"].get<uint64_t>();
    }
    return tokens;
  };
  ASSERT_TRUE(Eventually([&] { return tokens_in_trace() == 200 * 8 * 16; }));
  std::ofstream(daemon().folder() / "trace") << recorder->output();
  const Json replayed = JsonOf(RunScript(
      R"(grep -v '"input_length":16,' "$1" | kvdepot --json replay - --capacity-blocks 64 --policy lru)",
      {daemon().folder() / "trace"}));
  EXPECT_NEAR(replayed["hit_rate"].get<double>() * 200 * 8 * 16, totals.hits(0).tokens(), 0.5);
}

}  // namespace
}  // namespace kvdepot::test
