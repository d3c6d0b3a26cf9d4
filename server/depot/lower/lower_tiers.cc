#include "server/depot/lower/lower_tiers.h"

#include <absl/time/clock.h>

#include "common/status.h"

namespace kvdepot::depot {
namespace {

constexpr size_t kMostObjectsInFetches = size_t{1} << 20;
constexpr const char* kPurgeAgain = "; the others are purged, so purge again";

}  // namespace

absl::Status LowerTiers::Open(const Options& options) {
  const auto add = [&](const char* name, absl::StatusOr<std::unique_ptr<tiers::Tier>> tier,
                       bool shared) {
    if (!tier.ok()) return Within(name, tier.status());
    if (const auto& [key, plain_records] = options.encryption; !key.empty()) {
      using enum tiers::EncryptionOptions::PlainRecords;
      const bool reads_plain = plain_records == kAll || (plain_records == kDisk && !shared);
      tier = tiers::Encrypted(*std::move(tier), key, reads_plain);
    }
    const uint64_t batch_bytes = std::min(options.host_pool_bytes / 16, 64 * kMiB);
    tiers_.push_back(
        std::make_unique<LowerTier>(*std::move(tier), shared, cache_, log_, batch_bytes));
    return absl::OkStatus();
  };
  if (options.has_disk())
    KVD_RETURN_IF_ERROR(add("disk", tiers::OpenDisks(options.disk_folders()), /*shared=*/false));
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

struct LowerTiers::Job {
  Job(LowerTiers& owner, Fetch::Request request, FetchCallback callback)
      : fetch(owner.cache_, owner.tiers_, std::move(request)), done(std::move(callback)) {}

  Fetch fetch;
  const FetchCallback done;
};

void LowerTiers::StartFetch(Fetch::Request request, FetchCallback done) {
  // Hints leave room for lookups.
  const size_t most = request.is_hint ? kMostObjectsInFetches / 2 : kMostObjectsInFetches;
  const auto job = std::make_shared<Job>(*this, std::move(request), std::move(done));
  const size_t objects = objects_in_fetches_ += job->fetch.objects();
  if (objects > most) job->fetch.Abandon(Abandoned::kBusy);
  if (objects > most || !job->fetch.Survey()) return Finish(*job);
  locators_->Post({job->fetch.deadline(), [this, job] { ReadOn(job, job->fetch.Locate()); },
                   [this, job] { Expire(*job); }});
}

// Fetches of one prefix merge here: while one reads a batch, those that need the same wait, and
// then find it in the host pool.
void LowerTiers::ReadOn(const std::shared_ptr<Job>& job, bool has_more) {
  if (!has_more) return Finish(*job);
  readers_->Post({.deadline = job->fetch.deadline(),
                  .run = [this, job] { ReadOn(job, job->fetch.ReadBatch()); },
                  .expire = [this, job] { Expire(*job); },
                  .needs = [job](const Key& chunk) { return job->fetch.Needs(chunk); },
                  .works_on = job->fetch.next_key()});
}

void LowerTiers::Expire(Job& job) {
  job.fetch.AbandonAtDeadline();
  Finish(job);
}

void LowerTiers::Finish(Job& job) {
  objects_in_fetches_ -= job.fetch.objects();
  if (const std::optional<Fetch::Loss> loss = job.fetch.Finish()) {
    const absl::MutexLock lock(&mutex_);
    AbandonedCount& count = abandoned_.at(static_cast<size_t>(loss->reason));
    ++count.fetches;
    count.tokens += loss->tokens;
  }
  job.done(job.fetch);
}

AbandonedCounts LowerTiers::abandoned() const {
  const absl::MutexLock lock(&mutex_);
  return abandoned_;
}

absl::Status LowerTiers::Failure(const LowerTier& tier, const std::string& cause) {
  return absl::AbortedError(fmt::format("the {} tier: {}", tier.GetReport().name, cause));
}

LowerTiers::Purged LowerTiers::Purge(const std::set<PurgeTarget>& targets, bool with_cluster) {
  Purged purged;
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    if (tier->shared() && !with_cluster) continue;
    const absl::StatusOr<Generations::Witness> witness = tier->generations().Purge(targets);
    if (tier->shared()) purged.witness = witness;
    if (!witness.ok())
      purged.status.Update(Failure(*tier, MessageOf(witness.status()) + kPurgeAgain));
  }
  return purged;
}

absl::Status LowerTiers::Confirm(const Purged& purged) const {
  absl::Status status = purged.status;
  if (cluster() == nullptr || !purged.witness.ok()) return status;
  const absl::Status stood = cluster()->generations().Confirm(*purged.witness);
  if (!stood.ok()) status.Update(Failure(*cluster(), MessageOf(stood) + kPurgeAgain));
  return status;
}

absl::Status LowerTiers::Run(const tiers::Sweep& sweep, bool with_cluster, Milestone& milestone) {
  const char* const failed = sweep.action == tiers::Sweep::kCount   ? "it was not counted"
                             : sweep.action == tiers::Sweep::kErase ? "it is not wholly erased"
                                                                    : "its room was not freed";
  absl::Status status;
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    if (tier->shared() && !with_cluster) continue;
    if (const absl::StatusOr<tiers::Amount> found = tier->tier().Run(sweep); found.ok()) {
      milestone.tiers.push_back({tier->GetReport().name, found->records, found->bytes});
    } else {
      status.Update(Failure(*tier, MessageOf(Within(failed, found.status()))));
    }
  }
  return status;
}

absl::Status LowerTiers::Refresh(const absl::Status& cluster_log_read) {
  absl::Status status;
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    status.Update(
        tier->generations().Refresh(tier->shared() ? cluster_log_read : absl::OkStatus()));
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
