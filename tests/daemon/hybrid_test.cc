// Models that mix full attention with windows and recurrent state.

#include "tests/support/hybrid_worker.h"

namespace kvdepot::test {
namespace {

using Tables = HybridWorker::Tables;

constexpr uint64_t kGroupBytes = 16384;  // Of kSmallModel.

// Leaves only blocks [first, end) of a table.
void KeepOnly(Ids& table, size_t first, size_t end) {
  for (size_t i = 0; i < table.size(); ++i) {
    if (i < first || i >= end) table[i] = 0;
  }
}

class LayoutHybrid : public DaemonTest {
 protected:
  // Full attention, a window that reaches into 3 chunks, and recurrent state.
  HybridWorker ThreeKinds() {
    return {backend(), {{}, {.window = 40}, {.recurrent = true}}, 64, socket()};
  }

  // Stores 16K-token conversations as chunked prefill would, and counts those that can be resumed.
  size_t ResumableConversations(std::optional<uint32_t> window) {
    constexpr size_t kChunks = 1024;
    constexpr size_t kStep = 128;
    constexpr size_t kConversations = 48;
    StartDaemon("25MiB");
    HybridWorker gemma(backend(),
                       {{.shape = {.layers = 1, .heads = 1, .head_size = 8}},
                        {.shape = {.layers = 5, .heads = 1, .head_size = 8}, .window = window}},
                       kChunks + 1, socket());
    std::vector<Key> keys;
    for (size_t n = 0; n < kConversations; ++n) {
      keys = PromptKeys(n, kChunks);
      for (size_t end = kStep; end <= kChunks; end += kStep) {
        Must(gemma
                 .Store(std::span(keys).first(end), end - kStep, gemma.Consecutive(1, kStep),
                        end == kChunks)
                 .status);
      }
    }
    Tables tables = gemma.Consecutive(1, kChunks);
    const size_t needed = window.value_or(kChunks * 16) / 16;
    EXPECT_EQ(gemma.Load(keys, tables).bytes, (kChunks + 5 * needed) * 512);
    KeepOnly(tables[1], kChunks - needed, kChunks);
    EXPECT_OK(gemma.Verify(keys, tables));

    size_t resumable = 0;
    for (size_t n = 0; n < kConversations; ++n)
      resumable += gemma.HitChunks(PromptKeys(n, kChunks)) / kChunks;
    return resumable;
  }
};
ON_BOTH_BACK_ENDS(LayoutHybrid);

TEST_P(LayoutHybrid, OnlyTheNeededChunksAreLeasedAndLoaded) {
  StartDaemon();
  HybridWorker worker = ThreeKinds();
  const std::vector<Key> keys = PromptKeys(1, 20);
  EXPECT_EQ(worker.Store(keys).stored_objects, 60);

  const Hit hit = worker.client().Lookup(keys).get();
  EXPECT_EQ(hit.chunks, 20);
  EXPECT_EQ(Holdings().in_use_objects(), 20 + 3 + 1);
  Tables tables = worker.Consecutive(30, 20);
  EXPECT_EQ(worker.Load(keys, tables, hit.lease).bytes, 24 * kGroupBytes);
  KeepOnly(tables[1], 17, 20);
  KeepOnly(tables[2], 19, 20);
  EXPECT_OK(worker.Verify(keys, tables));
}

// Failure case 20.
TEST_P(LayoutHybrid, NullBlocksAreNeverPublishedAndTheHitFallsBackPastThem) {
  StartDaemon();
  HybridWorker worker = ThreeKinds();
  const std::vector<Key> keys = PromptKeys(1, 20);
  Tables tables = worker.Consecutive(1, 20);
  KeepOnly(tables[1], 8, 20);  // The window has chunks 8 to 19, but for 17.
  tables[1][17] = 0;
  for (size_t chunk = 0; chunk < 20; ++chunk) {  // There is state after 5, 10, 15 and 20 chunks.
    if (chunk % 5 != 4) tables[2][chunk] = 0;
  }
  const Outcome stored = worker.Store(keys, 0, tables, true);
  EXPECT_EQ(stored.skipped_objects, 9 + 16);
  EXPECT_EQ(Holdings().objects(), 20 + 11 + 4);

  EXPECT_EQ(worker.HitChunks(keys), 15);  // Neither 20, nor 0 for the first miss.
  const Hit branch = worker.client().Lookup(std::span(keys).first(14)).get();
  EXPECT_EQ(branch.chunks, 0);
  EXPECT_EQ(branch.shared_chunks, 14);
  Tables to = worker.Consecutive(30, 15);
  KeepOnly(to[1], 12, 15);
  KeepOnly(to[2], 14, 15);
  ASSERT_OK(worker.Load(std::span(keys).first(15), to).status);
  EXPECT_OK(worker.Verify(std::span(keys).first(15), to));
}

// Failure case 21.
TEST_P(LayoutHybrid, OneFailedGroupFailsTheWholeSpan) {
  StartDaemon();
  HybridWorker worker = ThreeKinds();
  const std::vector<Key> keys = PromptKeys(1, 8);
  Tables tables = worker.Consecutive(1, 8);
  tables[1][6] = 0;
  Must(worker.Store(keys, 0, tables, true).status);
  const Outcome outcome = worker.Load(keys, worker.Consecutive(1, 8));
  EXPECT_THAT(outcome.status, FailsWith(StatusCode::kNotFound, "chunk 6"));
  EXPECT_THAT(outcome.unfilled_chunks, testing::ElementsAre(0, 1, 2, 3, 4, 5, 6, 7));
}

TEST_P(LayoutHybrid, GroupsWithDifferentBlockSizesShareAChunk) {
  StartDaemon();
  const auto blocks_of = [](uint32_t tokens) {
    return ModelShape{.layers = 2, .heads = 1, .block_tokens = tokens};
  };
  HybridWorker worker(backend(),
                      {{.shape = blocks_of(24)},
                       {.shape = blocks_of(16), .window = 20},
                       {.shape = blocks_of(16), .recurrent = true}},
                      64, socket());
  ASSERT_EQ(worker.client().chunk_tokens(), 48);
  const std::vector<Key> keys = PromptKeys(1, 4, 48);
  Tables from = worker.Consecutive(1, 4);
  KeepOnly(from[2], 11, 12);  // Only a chunk's last block of state is read.
  EXPECT_EQ(worker.Store(keys, 0, from, true).stored_objects, 4 + 4 + 1);

  Tables to = worker.Consecutive(30, 4);
  KeepOnly(to[1], 10, 12);  // The window needs two of the last chunk's three blocks.
  ASSERT_OK(worker.Load(keys, to).status);
  KeepOnly(to[2], 11, 12);
  EXPECT_OK(worker.Verify(keys, to));
}

TEST_P(LayoutHybrid, AGemmaLikeModelKeepsThreeTimesAsManyConversations) {
  const size_t all_full = ResumableConversations(std::nullopt);
  const size_t with_windows = ResumableConversations(1024);
  std::cout << "resumable: " << with_windows << " with windows, " << all_full << " without\n";
  EXPECT_EQ(all_full, 8);  // 3 MiB each.
  EXPECT_GE(with_windows, 3 * all_full);
}

}  // namespace
}  // namespace kvdepot::test
