// The disk tier under kill -9.

#include <csignal>
#include <iostream>
#include <random>

#include "client/harness/noise.h"
#include "client/harness/process.h"
#include "tests/tiers/child_writer.h"
#include "tests/tiers/disk_test.h"

namespace kvdepot::test::stores {
namespace {

constexpr uint64_t kTierBytes = 8 * kMiB;
constexpr uint64_t kLargest = 200 * kKiB;
constexpr uint64_t kBatch = 6;
// So many always fit in the ring beside a batch that is being written.
constexpr uint64_t kSurvivors = kTierBytes * 9 / 10 / kLargest - kBatch;

Records RecordsBetween(Tier& tier, uint64_t first, uint64_t end) {
  std::vector<uint64_t> sizes;
  for (uint64_t i = first; i < end; ++i) sizes.push_back(1 + harness::Mix(i) % kLargest);
  return bench::NumberedRecords(kScope, GenerationOf(tier), first, sizes);
}

using TiersDiskKill = DiskTest;

TEST_F(TiersDiskKill, AHundredKillsLoseNoCompleteRecordAndYieldNoWrongByte) {
  options_.bytes = kTierBytes;
  std::mt19937 random(1);
  uint64_t end = 0;  // Of the records whose writes have returned.
  for (int kill = 0; kill < 100; ++kill) {
    SCOPED_TRACE(kill);
    const auto child = Must(harness::Process::Start(
        {harness::ProgramPath("kvdepot-tests"), "--child-writer", options_.path,
         std::to_string(end), kill % 4 == 3 ? "fallback" : "auto"}));
    ASSERT_TRUE(Eventually([&] { return !child->output().empty(); })) << child->errors();
    absl::SleepFor(absl::Microseconds(random() % 10'000));
    child->Signal(SIGKILL);
    ASSERT_EQ(child->Wait(absl::Minutes(1)), 128 + SIGKILL) << child->errors();
    end += child->output().size() * kBatch;

    const uint64_t older = std::min<uint64_t>(end, 150);
    const Records records = RecordsBetween(Open(), end - older, end + kBatch);
    const std::string listed = Has(*tier_, records);
    ASSERT_EQ(Get(*tier_, records), listed);
    const uint64_t survivors = std::min(end, kSurvivors);
    ASSERT_EQ(listed.substr(older - survivors, survivors), Hits(survivors));
    ASSERT_EQ(tier_->GetReport().records, std::ranges::count(listed, '1'));
    tier_.reset();
  }
}

}  // namespace

// Prints a dot after each batch.
int RunChildWriter(std::span<char*> arguments) {
  const bool fallback = std::string_view(arguments[2]) == "fallback";
  const auto tier =
      Must(tiers::OpenDisk({.path = arguments[0],
                            .bytes = kTierBytes,
                            .io = fallback ? tiers::IoMode::kFallback : tiers::IoMode::kAuto}));
  for (uint64_t first = std::stoull(arguments[1]);; first += kBatch) {
    if (Put(*tier, RecordsBetween(*tier, first, first + kBatch)).failed > 0) return 1;
    std::cout << '.' << std::flush;
  }
}

}  // namespace kvdepot::test::stores
