// How layers form transfer groups, as the daemon reports it when a worker attaches.

#include <fmt/ranges.h>

#include "common/status.h"
#include "server/layout/copy_plan.h"
#include "tests/support/example_layers.h"
#include "tests/support/raw_client.h"

namespace kvdepot::test {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

Layer A(std::optional<uint32_t> window = std::nullopt) { return KvLayer(8, window); }
Layer B(std::optional<uint32_t> window = std::nullopt) { return KvLayer(16, window); }
Layer M(uint32_t tokens_per_slot = 1) { return KeyOnlyLayer(tokens_per_slot); }

class LayoutGrouping : public DaemonTest {
 protected:
  // The chunk's tokens, and then each group.
  absl::StatusOr<std::vector<std::string>> Attach(std::vector<Layer> layers,
                                                  std::vector<EngineGroup> groups = {}) {
    if (!memory_) {
      StartDaemon();
      memory_ = Must(harness::WorkerMemory::Create(backend(), kExampleLayerBytes));
    }
    ClientOptions options{
        .name_space = {"table", "1"},
        .layout = LayoutOf(std::move(layers), std::move(groups), memory_->bytes().data())};
    memory_->AddTo(options);
    KVD_ASSIGN_OR_RETURN(const v1::AttachResponse response,
                         RawClient(socket(), options).Attach([](auto& request, auto&) {
                           request.clear_chunk_tokens();
                         }));
    std::vector<std::string> report = {fmt::format("chunk {}", response.chunk_tokens())};
    for (const v1::TransferGroup& group : response.transfer_groups()) {
      report.push_back(fmt::format(
          "({}) in {}: kv {}, heads {}, block {}{}", fmt::join(group.layers(), ","),
          group.engine_group(), group.kv_count(), group.heads(), group.tokens_per_block(),
          group.has_window_tokens() ? fmt::format(", window {}", group.window_tokens()) : ""));
    }
    return report;
  }

 private:
  std::unique_ptr<harness::WorkerMemory> memory_;
};
ON_BOTH_BACK_ENDS(LayoutGrouping);

TEST_P(LayoutGrouping, LayersGroupByEngineGroupAndShapeInOrderOfTheirFirst) {
  EXPECT_THAT(Must(Attach({A(), A()})),
              ElementsAre("chunk 16", "(0,1) in 0: kv 2, heads 8, block 16"));
  EXPECT_THAT(Must(Attach({A(), A(), A(), A()}, {{{0, 2}, 16}, {{1, 3}, 16}})),
              ElementsAre("chunk 16", "(0,2) in 0: kv 2, heads 8, block 16",
                          "(1,3) in 1: kv 2, heads 8, block 16"));
  EXPECT_THAT(
      Must(Attach({A(), A(), A(), A(), B()}, {{{0, 2, 4}, 16}, {{1, 3}, 16}})),
      ElementsAre("chunk 16", "(0,2) in 0: kv 2, heads 8, block 16",
                  "(1,3) in 1: kv 2, heads 8, block 16", "(4) in 0: kv 2, heads 16, block 16"));
  EXPECT_THAT(Must(Attach({A(), M()}, {{{0}, 16}, {{1}, 16}})),
              ElementsAre("chunk 16", "(0) in 0: kv 2, heads 8, block 16",
                          "(1) in 1: kv 1, heads 1, block 16"));
  EXPECT_THAT(Must(Attach({A(), B(), A()}, {{{2}, 16}, {{0}, 16}})),  // Layer 1 is in no group.
              ElementsAre("chunk 16", "(0) in 1: kv 2, heads 8, block 16",
                          "(2) in 0: kv 2, heads 8, block 16"));
}

TEST_P(LayoutGrouping, EachGroupHasOneWindow) {
  Layer windowed_mla = M();
  windowed_mla.window_tokens = 128;
  EXPECT_THAT(Must(Attach({A(), A(64), A(128)}, {{{0}, 16}, {{1}, 16}, {{2}, 16}})),
              ElementsAre("chunk 16", "(0) in 0: kv 2, heads 8, block 16",
                          "(1) in 1: kv 2, heads 8, block 16, window 64",
                          "(2) in 2: kv 2, heads 8, block 16, window 128"));
  EXPECT_THAT(Must(Attach({A(), B(512), windowed_mla}, {{{0, 1}, 16}, {{2}, 16}})),
              ElementsAre("chunk 16", "(0) in 0: kv 2, heads 8, block 16",
                          "(1) in 0: kv 2, heads 16, block 16, window 512",
                          "(2) in 1: kv 1, heads 1, block 16, window 128"));
  EXPECT_THAT(
      Attach({A(), A(64)}, {{{0, 1}, 16}}),
      FailsWith(kInvalidArgument,
                "different sliding window sizes in one group: layout.layers[0] (\"layer0\") "
                "has no window and layout.layers[1] (\"layer1\") has a window of 64"));
}

TEST_P(LayoutGrouping, AnEnginesBlockMayHoldMoreTokensThanAPageHasSlots) {
  EXPECT_THAT(Must(Attach({A(), A(), M(8), M(8)}, {{{0, 1}, 16}, {{2, 3}, 128}})),
              ElementsAre("chunk 128", "(0,1) in 0: kv 2, heads 8, block 16",
                          "(2,3) in 1: kv 1, heads 1, block 128"));
  Layer compressed = A();
  compressed.tokens_per_slot = 8;
  EXPECT_THAT(Must(Attach({compressed, compressed, M(8), M(8)}, {{{0, 1, 2, 3}, 128}})),
              ElementsAre("chunk 128", "(0,1) in 0: kv 2, heads 8, block 128",
                          "(2,3) in 0: kv 1, heads 1, block 128"));
  // To guess between a compressed cache and a block of eight pages could move an eighth of the
  // data.
  EXPECT_THAT(Attach({M()}, {{{0}, 128}}),
              FailsWith(kInvalidArgument, "set pages_per_block if a block spans pages"));
}

TEST_P(LayoutGrouping, ALayerInTwoEngineGroupsIsRefusedByName) {
  EXPECT_THAT(Attach({A()}, {{{0}, 16}, {{0}, 16}}),
              FailsWith(kInvalidArgument,
                        "layout.layers[0] (\"layer0\") is listed in engine groups 0 and 1"));
  EXPECT_THAT(Attach({A()}, {{{0, 1}, 16}}), FailsWith(kInvalidArgument, "names layer 1"));
}

TEST(LayoutPlan, EachTransferGroupGetsItsEngineGroupsBlockIds) {
  std::vector<std::byte> memory(kExampleLayerBytes);
  const layout::Grouping grouping = Must(layout::GroupLayers(
      LayoutOf({A(), A(), A(), A(), B()}, {{{0, 2, 4}, 16}, {{1, 3}, 16}}, memory.data()), 0));
  const std::vector<layout::Addresses> addresses = {{.values = {10}}, {.values = {20}}};
  std::vector<Ids> expanded;
  for (const layout::CopyPlan& plan : Must(PlanLoad(grouping, addresses, 1)))
    expanded.push_back(plan.slots);
  EXPECT_THAT(expanded, ElementsAre(Ids{10}, Ids{20}, Ids{10}));
}

TEST(LayoutPlan, SlotsThatFillWholeBlocksMoveByPage) {
  std::vector<std::byte> memory(kExampleLayerBytes);
  const layout::Grouping grouping =
      Must(layout::GroupLayers(LayoutOf({A()}, {}, memory.data()), 0));
  std::vector<layout::Addresses> addresses = {{layout::Addresses::Form::kSlots, Range(48, 32)}};
  const layout::CopyPlan whole = Must(PlanLoad(grouping, addresses, 2)).front();
  EXPECT_EQ(whole.slots, (Ids{3, 4}));
  EXPECT_EQ(whole.geometry->span_bytes, 16 * 8 * 64 * 2);

  addresses[0].values = Range(49, 32);
  EXPECT_EQ(Must(PlanLoad(grouping, addresses, 2)).front().geometry->span_bytes, 8 * 64 * 2);
}

}  // namespace
}  // namespace kvdepot::test
