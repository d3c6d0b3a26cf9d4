// Writing the whole host pool to the lower tiers, for `flush`, `drain` and a clean stop.

#include <absl/cleanup/cleanup.h>
#include <absl/time/clock.h>
#include <spdlog/spdlog.h>

#include "common/status.h"
#include "server/cache/sweep.h"
#include "server/depot/lower/lower_tiers.h"

namespace kvdepot::depot {
namespace {

void AddDropped(const std::string& tier, const WriteCounts& from, const WriteCounts& to,
                bool earlier, Milestone& milestone) {
  for (const auto& [fate, reason] : kDropReasons) {
    if (to[fate] > from[fate])
      milestone.left_out.push_back({tier, reason, to[fate] - from[fate], earlier});
  }
}

}  // namespace

absl::Status LowerTier::Flush(std::span<const cache::Event> objects, Milestone& milestone,
                              const Progress& progress, absl::Time deadline) {
  KVD_RETURN_IF_ERROR(generations_.Refresh());
  ++flushes_;
  const absl::Cleanup count_out = [this] { --flushes_; };
  const absl::MutexLock lock(&writer_mutex_);
  TakeOffers(absl::ZeroDuration());
  const Report before = GetReport();
  AddDropped(before.name, at_last_flush_, before.writes, /*earlier=*/true, milestone);
  const Milestone start = milestone;

  absl::Status status;
  writer_.BeginFlush(objects);
  do {
    writer_.WriteBatch(deadline);
    PublishCounts();
    const Report now = GetReport();
    const auto more = [&](Fate fate) { return now.writes[fate] - before.writes[fate]; };
    milestone = start;
    milestone.objects += more(Fate::kWritten) + more(Fate::kPresent);
    milestone.bytes += now.written_bytes - before.written_bytes;
    AddDropped(now.name, before.writes, now.writes, /*earlier=*/false, milestone);
    if (!progress(milestone)) {
      status = absl::CancelledError("the call was cancelled");
    } else if (absl::Now() >= deadline && (!writer_.idle() || more(Fate::kFailed) > 0)) {
      status = absl::DeadlineExceededError("time ran out");
    } else if (more(Fate::kFailed) > 0) {
      status = absl::AbortedError(now.last_error.message());
    }
  } while (status.ok() && !writer_.idle());
  writer_.EndFlush();
  at_last_flush_ = writer_.counts();
  return status;
}

absl::Status LowerTiers::Flush(const Progress& progress, absl::Time deadline) {
  std::vector<cache::Event> objects;
  cache::Sweep sweep(
      cache_, [this](const cache::Space& /*space*/) { return !empty(); },
      cache::Sweep::Action::kList);
  while (!sweep.done()) std::ranges::move(sweep.Step(), std::back_inserter(objects));
  std::ranges::sort(objects, [](const cache::Event& a, const cache::Event& b) {
    return std::tie(b.last_use, a.position) < std::tie(a.last_use, b.position);
  });

  absl::Status status;
  Milestone milestone{.total_objects = objects.size() * tiers_.size()};
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    const uint64_t before = milestone.objects;
    absl::Status cause = tier->Flush(objects, milestone, progress, deadline);
    if (absl::IsCancelled(cause)) return cause;
    if (cause.ok()) continue;
    status.Update(
        Failure(*tier, fmt::format("not all could be written, only {} of {} objects: {}",
                                   milestone.objects - before, objects.size(), MessageOf(cause))));
  }
  for (const Milestone::LeftOut& some : milestone.left_out) {
    if (some.earlier) continue;
    spdlog::info("a flush left {} objects out of the {} tier: {}", some.objects, some.tier,
                 some.reason);
  }
  return status;
}

}  // namespace kvdepot::depot
