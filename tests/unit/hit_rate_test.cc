// The hit rates of the eviction policies, on made-up traces and a real one.

#include <filesystem>
#include <list>
#include <map>
#include <sstream>

#include "tests/sanitizers/skip.h"
#include "tests/support/checks.h"
#include "tests/support/programs.h"
#include "tests/support/workloads.h"

namespace kvdepot::test {
namespace {

using replay::HitRate;
using replay::Trace;

// A list that each prompt enters tail first, so that its tail leaves first.
double ListHitRate(const Trace& trace, size_t capacity) {
  std::list<uint64_t> order;
  std::map<uint64_t, std::list<uint64_t>::iterator> cached;
  double hits = 0;
  for (const auto& [seconds, prompt] : trace) {
    for (size_t i = 0; i < prompt.size() && cached.contains(prompt[i]); ++i) ++hits;
    for (const uint64_t id : replay::Prompt(prompt.rbegin(), prompt.rend())) {
      if (cached.contains(id)) order.erase(cached[id]);
      cached[id] = order.insert(order.end(), id);
    }
    for (; order.size() > capacity; order.pop_front()) cached.erase(order.front());
  }
  return hits / replay::CountBlocks(trace);
}

TEST(TiersHitRate, LruEqualsAPlainList) {
  Workloads make(1);
  const Trace trace = Workloads::Join(
      {make.Chat({.conversations = 400, .pause = 20, .goes_on = 0.6}),
       make.Documents({.requests = 800, .documents = 200, .skew = 0.9, .tail_blocks = 2})});
  for (const size_t capacity : {1, 30, 300, 3000, 300'000}) {
    EXPECT_DOUBLE_EQ(HitRate(trace, capacity, kLru), ListHitRate(trace, capacity)) << capacity;
  }
}

struct Workload {
  const char* name;
  Trace (*make)(Workloads&);
  double gain;  // The least, over LRU, in the smallest pool. 0 where there is nothing to learn.
};
void PrintTo(const Workload& workload, std::ostream* out) { *out << workload.name; }

Trace Forgetful(Workloads& make) {
  return make.Chat({.conversations = 2000, .pause = 100, .goes_on = 0.6});
}
Trace TwoTurns(Workloads& make) {
  return make.Chat({.conversations = 2500, .pause = 150, .goes_on = 1, .turns = 2});
}
Trace Agents(Workloads& make) {
  return make.Chat({.conversations = 500, .pause = 4, .goes_on = 0.9, .system_blocks = 12});
}
Trace SystemPrompts(Workloads& make) {
  return make.Documents({.requests = 5000, .documents = 200, .skew = 1, .tail_blocks = 8});
}
Trace Zipf(Workloads& make) {
  return make.Documents({.requests = 5000, .documents = 4000, .skew = 0.9, .tail_blocks = 1});
}
Trace Uniform(Workloads& make) { return make.Documents({.requests = 5000, .documents = 1000}); }
Trace Loop(Workloads& make) {
  const Trace lap = make.Scan(450, 16);
  return Workloads::Join({lap, lap, lap, lap, lap, lap, lap, lap});
}
Trace ChatAfterAScan(Workloads& make) {
  return Workloads::Join({make.Scan(2000, 12), Forgetful(make)});
}
Trace ZipfThenChat(Workloads& make) { return Workloads::Join({Zipf(make), TwoTurns(make)}); }
Trace ChangingFavourites(Workloads& make) {
  const Workloads::Library library{.requests = 1500, .documents = 350, .skew = 0.5};
  return Workloads::Join({make.Documents(library), make.Documents(library), make.Documents(library),
                          make.Documents(library)});
}

class TiersWorkload : public testing::TestWithParam<Workload> {};
INSTANTIATE_TEST_SUITE_P(
    , TiersWorkload,
    testing::Values(Workload{"forgetful_chat", Forgetful, 0}, Workload{"two_turns", TwoTurns, 0.5},
                    Workload{"agents", Agents, 0}, Workload{"system_prompts", SystemPrompts, 0.1},
                    Workload{"zipf", Zipf, 0.2}, Workload{"uniform", Uniform, 0},
                    Workload{"loop", Loop, 0}, Workload{"chat_after_a_scan", ChatAfterAScan, 0},
                    Workload{"zipf_then_chat", ZipfThenChat, 0.2},
                    Workload{"changing_favourites", ChangingFavourites, 0}),
    testing::PrintToStringParamName());

TEST_P(TiersWorkload, TheAdaptivePolicyIsNeverAPercentBelowLru) {
  Workloads make(1);
  const Trace trace = GetParam().make(make);
  for (const size_t capacity : {2000, 3000, 4000, 6000, 8000, 16000}) {
    const double adaptive = HitRate(trace, capacity, kAdaptive);
    const double lru = HitRate(trace, capacity, kLru);
    std::printf("%6zu blocks: adaptive %.1f%%, lru %.1f%%\n", capacity, adaptive * 100, lru * 100);
    EXPECT_GE(adaptive, 0.99 * lru) << capacity;
    if (capacity == 2000 && GetParam().gain > 0) {
      EXPECT_GT(adaptive, lru * (1 + GetParam().gain));
    }
  }
}

TEST(TiersHitRate, ALoopOverAlmostTwoPoolsHitsMoreThanAThird) {
  Workloads make(1);
  EXPECT_GT(HitRate(Loop(make), 4000, kAdaptive), 0.35);
}

// docs/eviction.md says where these come from. The figures of LRU are those of their README.
struct RealTrace {
  std::string file;
  size_t capacity;
  double lru;
  double least_ratio;
};
void PrintTo(const RealTrace& trace, std::ostream* out) {
  *out << trace.file.substr(0, trace.file.find('.')) << "_" << trace.capacity;
}

class TiersRealTrace : public testing::TestWithParam<RealTrace> {};
INSTANTIATE_TEST_SUITE_P(, TiersRealTrace,
                         testing::Values(RealTrace{"conversation.jsonl", 2000, 0.057, 1.85},
                                         RealTrace{"conversation.jsonl", 4000, 0.096, 1.6},
                                         RealTrace{"conversation.jsonl", 8000, 0.188, 0.99},
                                         RealTrace{"conversation.jsonl", 16000, 0.271, 0.99},
                                         RealTrace{"agents.jsonl.xz", 1000, 0.174, 1.7},
                                         RealTrace{"agents.jsonl.xz", 2000, 0.283, 1.55},
                                         RealTrace{"agents.jsonl.xz", 4000, 0.522, 1.2},
                                         RealTrace{"agents.jsonl.xz", 8000, 0.807, 0.99}),
                         testing::PrintToStringParamName());

TEST_P(TiersRealTrace, LruMatchesTheReferenceAndTheAdaptivePolicyHitsMore) {
  SKIP_UNDER_SANITIZER("it would take minutes, and the generated workloads run the same code");
  const auto& [file, capacity, expected_lru, least_ratio] = GetParam();
  const auto path = std::filesystem::path(KVDEPOT_SOURCE_DIR) / "../shared/traces" / file;
  if (!exists(path)) GTEST_SKIP() << "needs " << path.lexically_normal();
  std::istringstream text(RunScript(R"(xz -dcf "$1")", {path}).output);
  uint32_t block_tokens = 512;
  const Trace trace = Must(replay::ReadTrace(text, block_tokens));
  const double lru = HitRate(trace, capacity, kLru);
  EXPECT_NEAR(lru, expected_lru, 0.003);
  EXPECT_GE(HitRate(trace, capacity, kAdaptive), least_ratio * lru);
}

}  // namespace
}  // namespace kvdepot::test
