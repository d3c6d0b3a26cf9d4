#include "server/depot/insight/miss_causes.h"

namespace kvdepot::depot {
namespace {

MissReason ReasonOf(Abandoned abandoned) {
  switch (abandoned) {
    case Abandoned::kNoRoom:
      return MissReason::kShed;
    case Abandoned::kFailed:
      return MissReason::kTierDown;
    case Abandoned::kCancelled:  // Any other cause of that ends the lookup too.
      return MissReason::kPurged;
    default:
      return MissReason::kTierSlow;
  }
}

MissReason ReasonOf(cache::Loss::Cause cause) {
  constexpr std::array kReasons = {MissReason::kEvicted, MissReason::kDeclined, MissReason::kShed,
                                   MissReason::kExpired, MissReason::kPurged};
  return kReasons.at(static_cast<size_t>(cause));
}

// Why the lower tiers did not supply the first chunk that they were not known to have, if it is not
// simply that they lack it.
std::optional<MissReason> ReasonInTiers(const Fetch* fetch) {
  if (fetch == nullptr) return std::nullopt;
  const Fetch::Findings& found = fetch->findings();
  if (found.has_expired_copy) return MissReason::kExpired;
  if (found.abandoned_unlocated) return ReasonOf(*found.abandoned_unlocated);
  if (found.has_tier_down) return MissReason::kTierDown;
  return std::nullopt;
}

// An evicted chunk would have gone from the lower tiers too, had it been purged or expired since.
Miss MissOf(const cache::Cache::Gap& gap, const MissEvidence& evidence) {
  Miss miss{ReasonOf(gap.loss.cause), gap.chunks, gap.loss.at};
  if (miss.reason != MissReason::kEvicted || evidence.fetch == nullptr) return miss;
  const auto purged_at =
      static_cast<uint32_t>(evidence.purges.LatestOf(evidence.subject) / 1'000'000);
  if (purged_at >= gap.loss.at) return {MissReason::kPurged, gap.chunks, purged_at};
  if (const std::optional<MissReason> reason = ReasonInTiers(evidence.fetch)) {
    return {*reason, gap.chunks};
  }
  if (gap.loss.at < evidence.cache.OldestOf(evidence.profile.tenant)) {
    return {MissReason::kExpired, gap.chunks};
  }
  return miss;
}

}  // namespace

Misses ExplainMisses(const MissEvidence& evidence) {
  Misses misses;
  uint32_t next = evidence.hit_chunks;
  const auto add_up_to = [&](size_t end, MissReason reason) {
    if (end <= next) return;
    misses.push_back({reason, static_cast<uint32_t>(end - next)});
    next = end;
  };

  if (evidence.fetch != nullptr) {
    const Fetch::Findings& found = evidence.fetch->findings();
    if (found.abandoned) {
      // A cluster shows a record's age only when that is read.
      const bool is_old = found.abandoned == Abandoned::kFailed && found.has_expired_copy;
      add_up_to(found.located_chunks, is_old ? MissReason::kExpired : ReasonOf(*found.abandoned));
    }
    // What was located, and then purged or evicted before the answer, lacks no window.
    if (next >= found.located_chunks) add_up_to(found.shared_chunks, MissReason::kWindowMissing);
  }
  add_up_to(evidence.shared_chunks, MissReason::kWindowMissing);
  if (next == evidence.keys.size()) return misses;

  if (const auto gap = evidence.cache.GapAt(evidence.profile.spaces, evidence.keys.subspan(next))) {
    misses.push_back(MissOf(*gap, evidence));
    next += gap->chunks;
  } else if (const std::optional<MissReason> reason = ReasonInTiers(evidence.fetch)) {
    add_up_to(evidence.keys.size(), *reason);
  }
  add_up_to(evidence.keys.size(), MissReason::kNeverSeen);
  return misses;
}

}  // namespace kvdepot::depot
