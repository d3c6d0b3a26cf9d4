#include "server/depot/lower/lower_tier.h"

#include <absl/time/clock.h>

#include "common/thread_pool.h"

namespace kvdepot::depot {
namespace {

constexpr absl::Duration kRefreshPeriod = absl::Seconds(1);
constexpr absl::Duration kLongestWrite = absl::Seconds(10);
constexpr absl::Duration kLongestWait = absl::Milliseconds(250);
constexpr size_t kObjectsInABatch = 1024;

}  // namespace

LowerTier::LowerTier(std::unique_ptr<tiers::Tier> tier, bool shared, cache::Cache& cache,
                     uint64_t batch_bytes)
    : tier_(std::move(tier)),
      shared_(shared),
      cache_(cache),
      batch_bytes_(batch_bytes),
      generations_(*tier_, cache),
      offers_(cache.offers()),
      thread_([this] { Run(); }) {}

void LowerTier::Run() {
  NameThread("write-behind");
  cache::EventFeed::Batch batch;
  std::span<const cache::Event> left;
  for (absl::Time next_refresh = absl::InfinitePast(); !stopping_;) {
    if (absl::Now() >= next_refresh) {
      generations_.Refresh().IgnoreError();
      next_refresh = absl::Now() + kRefreshPeriod;
    }
    if (left.empty()) {
      batch = offers_.Next(kObjectsInABatch, kLongestWait);
      left = batch.events;
      unwritten_ += batch.lost;
    } else {
      unwritten_ += WriteBatch(left, tiers::WriteMode::kBehind, absl::Now() + kLongestWrite).failed;
    }
  }
}

tiers::Tally LowerTier::WriteBatch(std::span<const cache::Event>& events, tiers::WriteMode mode,
                                   absl::Time deadline) {
  const cache::Pins objects =
      cache_.Peek(events.first(std::min(events.size(), kObjectsInABatch)), batch_bytes_);
  events = events.subspan(objects.size());

  size_t unstamped = 0;
  std::vector<tiers::Record> records;
  for (size_t i = 0; i < objects.size(); ++i) {
    const cache::Object* const object = objects[i];
    // What our own disk had may be from before another daemon's purge.
    if (object == nullptr || (shared_ && object->is_private())) continue;
    const cache::Space& space = object->shelf().space;
    const std::optional<Generations::Stamp> stamp = generations_.Find(space.name_space);
    if (!stamp) {
      ++unstamped;
    } else if (stamp->Admits(*object)) {
      while (object->gpu_only()) absl::SleepFor(absl::Microseconds(200));
      records.push_back(stamp->RecordOf(space, object->key(), object->coded(), &object->bytes()));
    }
  }
  tiers::Tally tally = records.empty() ? tiers::Tally() : tier_->Write(records, mode, deadline);
  tally.failed += unstamped;
  return tally;
}

LowerTier::Report LowerTier::GetReport() const {
  Report report{tier_->GetReport(), hit_tokens_};
  report.dropped_writes += unwritten_;
  report.reachable = report.reachable && generations_.up();
  return report;
}

}  // namespace kvdepot::depot
