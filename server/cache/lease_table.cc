#include "server/cache/lease_table.h"

#include "common/limits.h"
#include "common/status.h"

namespace kvdepot::cache {
namespace {

absl::Status Unknown(uint64_t id) {
  return absl::NotFoundError(
      fmt::format("lease {} is unknown: it has expired, was released, or is from before a restart; "
                  "look up again",
                  id));
}

}  // namespace

absl::StatusOr<uint64_t> LeaseTable::Grant(const Holder& holder, std::vector<Pins> ranks,
                                           Clock::time_point now) {
  Lease lease{.taker = holder, .expiry = now + lifetime_};
  size_t objects = 0;
  for (uint32_t rank = 0; rank < ranks.size(); ++rank) {
    objects += ranks[rank].size();
    lease.shares.emplace(rank, std::make_shared<Pins>(std::move(ranks[rank])));
  }
  if (leases_.size() >= limits::kLeases || leased_objects_ + objects > limits::kLeasedObjects) {
    return absl::ResourceExhaustedError(
        fmt::format("{} leases hold {} objects, which is the limit; release unused leases",
                    leases_.size(), leased_objects_));
  }
  leased_objects_ += objects;
  leases_.emplace_hint(leases_.end(), next_id_, std::move(lease));
  return next_id_++;
}

void LeaseTable::Expire(Clock::time_point now) {
  while (!leases_.empty() && leases_.begin()->second.expiry <= now) Erase(leases_.begin());
}

absl::StatusOr<LeaseTable::Share> LeaseTable::FindShare(const Holder& holder, uint64_t id) const {
  const auto lease = leases_.find(id);
  if (lease == leases_.end() || lease->second.taker.instance != holder.instance || !holder.rank) {
    return Unknown(id);
  }
  const auto share = lease->second.shares.find(*holder.rank);
  if (share == lease->second.shares.end()) return Unknown(id);
  return share->second;
}

absl::Status LeaseTable::ReleaseShare(const Holder& holder, uint64_t id) {
  KVD_ASSIGN_OR_RETURN(const Share share, FindShare(holder, id));
  const auto lease = leases_.find(id);
  leased_objects_ -= share->size();
  lease->second.shares.erase(holder.rank.value_or(0));
  if (lease->second.shares.empty()) Erase(lease);
  return absl::OkStatus();
}

absl::Status LeaseTable::Release(const Holder& holder, uint64_t id) {
  const auto lease = leases_.find(id);
  if (lease == leases_.end() || lease->second.taker.instance != holder.instance) return Unknown(id);
  Erase(lease);
  return absl::OkStatus();
}

void LeaseTable::Forget(const Holder& holder) {
  for (auto next = leases_.begin(); next != leases_.end();) {
    const auto lease = next++;
    if (lease->second.taker.attachment == holder.attachment) {
      Erase(lease);
    } else if (lease->second.taker.instance == holder.instance) {
      ReleaseShare(holder, lease->first).IgnoreError();
    }
  }
}

void LeaseTable::Erase(Leases::iterator lease) {
  for (const auto& [rank, share] : lease->second.shares) leased_objects_ -= share->size();
  leases_.erase(lease);
}

}  // namespace kvdepot::cache
