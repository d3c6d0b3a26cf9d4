// The host pool and its allocator.

#include <random>

#include "server/memory/host_pool.h"
#include "tests/support/checks.h"

namespace kvdepot::test {
namespace {

using memory::Allocation;
using memory::Extent;

std::vector<Extent> ExtentsOf(const Allocation& allocation, size_t bytes) {
  std::vector<Extent> extents;
  allocation.ForEachExtent(0, bytes, [&](Extent extent) { extents.push_back(extent); });
  return extents;
}

TEST(TiersAllocator, MixedSizesNeverOverlapAndLoseAtMostAThirtySecond) {
  constexpr size_t kUnit = memory::Allocator::kAlignment;
  std::vector<std::byte> memory(32 * kMiB);
  std::vector<bool> taken(memory.size() / kUnit);
  const auto mark = [&](const Allocation& allocation, size_t bytes, bool take) {
    for (const Extent extent : ExtentsOf(allocation, bytes)) {
      for (size_t at = 0; at < extent.size(); at += kUnit) {
        const size_t unit = (&extent[at] - memory.data()) / kUnit;
        ASSERT_NE(taken[unit], take);
        taken[unit] = take;
      }
    }
  };
  memory::Allocator allocator;
  allocator.AddSegment(memory, 0);
  std::vector<std::pair<Allocation, size_t>> live;
  std::mt19937 random(1);
  size_t refusals = 0;
  for (int step = 0; step < 6000; ++step) {
    const size_t bytes = std::array{300, 4096, 70'000, 262'144, 999'999}.at(random() % 5);
    if (std::optional<Allocation> allocation = allocator.Allocate(bytes, 0)) {
      ASSERT_NO_FATAL_FAILURE(mark(*allocation, bytes, true));
      live.emplace_back(*std::move(allocation), bytes);
      continue;
    }
    ++refusals;
    ASSERT_LT(memory.size() - allocator.used_bytes(), bytes + kUnit + memory.size() / 32);
    for (int i = 0; i < 3; ++i) {
      std::swap(live[random() % live.size()], live.back());
      ASSERT_NO_FATAL_FAILURE(mark(live.back().first, live.back().second, false));
      live.pop_back();
    }
  }
  EXPECT_GT(refusals, 500);

  live.clear();
  const std::optional<Allocation> all = allocator.Allocate(memory.size(), 0);
  EXPECT_EQ(all ? ExtentsOf(*all, memory.size()).size() : 0, 1);
}

TEST(TiersAllocator, PrefersTheNamedNodeAndThenTakesAny) {
  std::vector<std::byte> near(kMiB);
  std::vector<std::byte> far(kMiB);
  memory::Allocator allocator;
  allocator.AddSegment(far, 0);
  allocator.AddSegment(near, 1);
  const std::optional<Allocation> allocation = allocator.Allocate(kMiB + kKiB, 1);
  const auto extents = allocation ? ExtentsOf(*allocation, kMiB + kKiB) : std::vector<Extent>();
  ASSERT_EQ(extents.size(), 2);
  EXPECT_EQ(extents[0].data(), near.data());
  EXPECT_EQ(extents[1].data(), far.data());
}

// Failure case 14.
TEST(TiersHostPool, PinsInSegmentsThatNoExtentCrosses) {
  const auto pool = Must(memory::HostPool::Create(
      {.bytes = 9 * kMiB, .segment_bytes = 2 * kMiB, .nodes = [] { return std::vector{0}; }}));
  std::vector<Extent> pinned;
  pool->PinWith({[&](Extent segment) {
    pinned.push_back(segment);
    return absl::OkStatus();
  }});
  ASSERT_TRUE(Eventually([&] {
    const memory::HostPool::Report report = pool->GetReport();
    return report.pinned_bytes == 9 * kMiB && report.ready_bytes == 9 * kMiB;
  }));
  EXPECT_EQ(pinned.size(), 5);

  const std::optional<Allocation> all = pool->allocator().Allocate(9 * kMiB, 0);
  const auto extents = all ? ExtentsOf(*all, 9 * kMiB) : std::vector<Extent>();
  ASSERT_EQ(extents.size(), 5);
  for (const Extent extent : extents) {
    EXPECT_LE(extent.size(), 2 * kMiB);
    EXPECT_EQ(std::ranges::count(pinned, extent.data(), &Extent::data), 1);
  }
}

std::unique_ptr<memory::HostPool> ReadyPool(uint64_t bytes) {
  auto pool = Must(memory::HostPool::Create({.bytes = bytes, .segment_bytes = 2 * kMiB}));
  EXPECT_TRUE(Eventually([&] { return pool->GetReport().ready_bytes == bytes; }));
  return pool;
}

TEST(TiersHostPool, PinningHoldsUpNobodyAndItsFailureIsReported) {
  absl::Notification may_pin;
  std::atomic<bool> fails = true;
  const memory::HostPool::Pinner pinner{[&](Extent /*segment*/) {
    may_pin.WaitForNotification();
    return fails ? absl::InternalError("no") : absl::OkStatus();
  }};
  const auto pool = ReadyPool(4 * kMiB);
  pool->PinWith(pinner);
  EXPECT_TRUE(pool->allocator().Allocate(4 * kMiB, 0));
  may_pin.Notify();
  ASSERT_TRUE(Eventually([&] { return !pool->GetReport().error.ok(); }));

  fails = false;
  pool->PinWith(pinner);
  ASSERT_TRUE(Eventually([&] { return pool->GetReport().error.ok(); }));
  EXPECT_EQ(pool->GetReport().pinned_bytes, 4 * kMiB);
}

TEST(TiersHostPool, ARetiredSegmentIsUnpinnedOnlyOnceItIsEmpty) {
  std::vector<Extent> unpinned;
  const auto pool = ReadyPool(6 * kMiB);
  pool->PinWith({[](Extent /*segment*/) { return absl::OkStatus(); },
                 [&](Extent segment) {
                   unpinned.push_back(segment);
                   return absl::OkStatus();
                 }});
  ASSERT_TRUE(Eventually([&] { return pool->GetReport().pinned_bytes == 6 * kMiB; }));
  std::optional<Allocation> all = pool->allocator().Allocate(6 * kMiB, 0);

  ASSERT_OK(pool->Resize(3 * kMiB));
  EXPECT_FALSE(Must(pool->ReleaseRetired()));
  EXPECT_TRUE(unpinned.empty());
  all.reset();
  EXPECT_FALSE(pool->allocator().Allocate(3 * kMiB + 1, 0));
  EXPECT_TRUE(Must(pool->ReleaseRetired()));
  EXPECT_EQ(unpinned.size(), 2);
  EXPECT_EQ(pool->GetReport().pinned_bytes, 3 * kMiB);
  EXPECT_TRUE(pool->allocator().Allocate(3 * kMiB, 0));
}

}  // namespace
}  // namespace kvdepot::test
