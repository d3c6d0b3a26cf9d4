#include "server/depot/lower/lower_tiers.h"

#include <absl/time/clock.h>

#include "common/status.h"
#include "server/cache/sweep.h"

namespace kvdepot::depot {
namespace {

constexpr size_t kMostObjectsInFetches = size_t{1} << 20;

// Its own code would tell an operator's client that the daemon is gone, or has timed out.
absl::Status TierFailure(const LowerTier& tier, const std::string& cause) {
  return absl::AbortedError(fmt::format("the {} tier: {}", tier.GetReport().name, cause));
}

}  // namespace

absl::Status LowerTiers::Open(const Options& options) {
  const auto add = [&](const char* name, absl::StatusOr<std::unique_ptr<tiers::Tier>> tier,
                       bool shared) {
    if (!tier.ok()) return Within(name, tier.status());
    const uint64_t batch_bytes = std::min(options.host_pool_bytes / 16, 64 * kMiB);
    tiers_.push_back(std::make_unique<LowerTier>(*std::move(tier), shared, cache_, batch_bytes));
    return absl::OkStatus();
  };
  if (options.has_disk())
    KVD_RETURN_IF_ERROR(add("disk", tiers::OpenDisk(options.disk), /*shared=*/false));
  if (options.has_cluster()) {
    KVD_RETURN_IF_ERROR(add("cluster", tiers::OpenCluster(options.cluster), /*shared=*/true));
  }
  if (empty()) return absl::OkStatus();
  readers_.emplace("tier-reader", 4);
  locators_.emplace("tier-locator", 2);
  return absl::OkStatus();
}

void LowerTiers::Follow(const std::shared_ptr<const Account>& account) {
  for (const std::unique_ptr<LowerTier>& tier : tiers_) tier->generations().Follow(account);
}

void LowerTiers::Prefetch(Fetch::Request request, std::function<void(const Fetch&)> done) {
  const auto fetch = std::make_shared<Fetch>(cache_, tiers_, std::move(request));
  auto finish = [this, fetch, done = std::move(done)] {
    objects_in_fetches_ -= fetch->objects();
    done(*fetch);
  };
  const size_t objects = objects_in_fetches_ += fetch->objects();
  if (objects > kMostObjectsInFetches || !fetch->Survey()) return finish();
  const auto read = [fetch, finish] {
    fetch->Read();
    finish();
  };
  const auto locate = [this, fetch, read, finish] {
    fetch->Locate() ? readers_->Post({fetch->deadline(), read, finish}) : finish();
  };
  locators_->Post({fetch->deadline(), locate, finish});
}

absl::Status LowerTiers::Flush(const Progress& progress, absl::Time deadline) {
  std::vector<cache::Event> objects;
  cache::Sweep sweep(
      cache_, [this](const cache::Space& /*space*/) { return !empty(); },
      cache::Sweep::Action::kList);
  while (!sweep.done()) std::ranges::move(sweep.Step(), std::back_inserter(objects));
  std::ranges::sort(objects, {}, &cache::Event::position);

  absl::Status status;
  Milestone milestone{.total_objects = objects.size() * tiers_.size()};
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    absl::Status cause = tier->generations().Refresh();
    for (std::span<const cache::Event> left = objects; cause.ok() && !left.empty();) {
      const uint64_t bytes_before = tier->GetReport().written_bytes;
      const tiers::Tally tally = tier->WriteBatch(left, tiers::WriteMode::kFlush, deadline);
      milestone.objects += tally.written + tally.present;
      milestone.bytes += tier->GetReport().written_bytes - bytes_before;
      if (!progress(milestone)) return absl::CancelledError("the call was cancelled");
      // A disk that has taken the records, and then failed to sync, shows only as unreachable.
      if (tally.failed == 0 && tier->GetReport().reachable) continue;
      cause = absl::Now() >= deadline ? absl::DeadlineExceededError("time ran out")
                                      : absl::AbortedError(tier->GetReport().last_error.message());
    }
    if (!cause.ok())
      status.Update(TierFailure(*tier, "not all could be written: " + MessageOf(cause)));
  }
  return status;
}

absl::Status LowerTiers::Purge(const Selection& selection) {
  absl::Status status;
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    const absl::Status purged = tier->generations().Purge(selection);
    if (!purged.ok())
      status.Update(
          TierFailure(*tier, MessageOf(purged) + "; the others are purged, so purge again"));
  }
  return status;
}

std::vector<LowerTier::Report> LowerTiers::GetReport() const {
  std::vector<LowerTier::Report> reports;
  reports.reserve(tiers_.size());
  for (const std::unique_ptr<LowerTier>& tier : tiers_) reports.push_back(tier->GetReport());
  return reports;
}

}  // namespace kvdepot::depot
