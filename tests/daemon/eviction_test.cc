// The eviction policies in a real daemon.

#include "tests/support/daemon_test.h"

namespace kvdepot::test {
namespace {

class TiersScan : public DaemonTest {
 protected:
  // Of a hot set that fills half the pool, and is not used during a scan of three pools.
  double ShareThatSurvives(const std::string& settings) {
    constexpr size_t kChunks = 16;
    constexpr size_t kPromptsInPool = 64;
    constexpr size_t kHot = kPromptsInPool / 2;
    StartDaemon("16MiB", settings);
    Worker worker = NewWorker(kSmallModel, kChunks);
    const auto serve = [&](size_t first, size_t prompts) {
      for (size_t prompt = first; prompt < first + prompts; ++prompt) {
        const std::vector<Key> keys = PromptKeys(prompt, kChunks);
        if (worker.HitChunks(keys) < kChunks) worker.Store(keys);
      }
    };
    serve(0, kHot);
    serve(0, kHot);
    serve(kHot, 3 * kPromptsInPool);
    EXPECT_GE(Status().counters().evicted_objects(), (kHot + 2 * kPromptsInPool) * kChunks);

    double hits = 0;
    for (size_t hot = 0; hot < kHot; ++hot) hits += worker.Restore(PromptKeys(hot, kChunks));
    return hits / (kHot * kChunks);
  }
};
ON_BOTH_BACK_ENDS(TiersScan);

// Failure case 19.
TEST_P(TiersScan, AHotSetSurvivesThreePoolsOfOneOffKeys) { EXPECT_GE(ShareThatSurvives(""), 0.9); }

TEST_P(TiersScan, UnderLruNoneOfItDoes) {
  EXPECT_EQ(ShareThatSurvives("host_pool.eviction: lru"), 0);
}

}  // namespace
}  // namespace kvdepot::test
