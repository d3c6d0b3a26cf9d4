#include "server/depot/lower/lower_tier.h"

#include <absl/time/clock.h>

#include "common/thread_pool.h"

namespace kvdepot::depot {
namespace {

constexpr absl::Duration kLongestWrite = absl::Seconds(10);
constexpr absl::Duration kLongestWait = absl::Milliseconds(20);

}  // namespace

LowerTier::LowerTier(std::unique_ptr<tiers::Tier> tier, bool shared, cache::Cache& cache,
                     const PurgeLog& log, uint64_t batch_bytes)
    : tier_(std::move(tier)),
      shared_(shared),
      feed_(cache.offers()),
      generations_(*tier_, cache, log),
      offers_(cache.offers()),
      writer_(*tier_, generations_, cache, shared, batch_bytes),
      counted_up_to_(offers_.position()),
      write_thread_([this] { WriteBehind(); }) {}

std::vector<bool> LowerTier::Read(std::span<const tiers::Record> records, absl::Time deadline) {
  read_rate_.Begin(absl::Now());
  std::vector<bool> found = tier_->Read(records, deadline);
  uint64_t bytes = 0;
  for (size_t i = 0; i < records.size(); ++i) bytes += found[i] ? records[i].bytes : 0;
  read_rate_.End(bytes, absl::Now());
  return found;
}

void LowerTier::WriteBehind() {
  NameThread("write-behind");
  while (!stopping_.HasBeenNotified()) {
    if (flushes_ > 0) {
      absl::SleepFor(kLongestWait);
      continue;
    }
    const absl::MutexLock lock(&writer_mutex_);
    TakeOffers(writer_.idle() ? kLongestWait : absl::ZeroDuration());
    if (writer_.idle()) continue;
    writer_.WriteBatch(absl::Now() + kLongestWrite);
    PublishCounts();
  }
}

void LowerTier::TakeOffers(absl::Duration wait) {
  // In pieces, since the cache waits for the feed while one is copied.
  constexpr size_t kAtOnce = 1024;
  for (size_t taken = 0; taken < cache::EventFeed::kCapacity; taken += kAtOnce) {
    const cache::EventFeed::Batch offers = offers_.Next(kAtOnce, std::exchange(wait, {}));
    writer_.Offer(offers);
    if (offers.events.size() < kAtOnce) break;
  }
  PublishCounts();
}

void LowerTier::PublishCounts() {
  const WriteCounts counts = writer_.counts();
  const absl::MutexLock lock(&counts_mutex_);
  counts_ = counts;
  counted_up_to_ = offers_.position();
}

LowerTier::Report LowerTier::GetReport() const {
  Report report{tier_->GetReport(), hit_tokens_, read_rate_.last()};
  {
    const absl::MutexLock lock(&counts_mutex_);
    report.writes = counts_;
    const uint64_t still_in_feed = feed_.added() - counted_up_to_;
    report.writes.offered += still_in_feed;
    report.writes.queued += still_in_feed;
  }
  report.reachable = report.reachable && generations_.up();
  return report;
}

}  // namespace kvdepot::depot
