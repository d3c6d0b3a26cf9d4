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

// How much of the nearer of the two limits this is; at the limit, kLeasedObjects.
size_t ShareOfLimits(size_t leases, size_t objects) {
  return std::max(leases * (limits::kLeasedObjects / limits::kLeases), objects);
}

}  // namespace

absl::StatusOr<uint64_t> LeaseTable::Grant(const std::string& tenant, const Holder& holder,
                                           std::map<uint32_t, Pins> by_rank, Clock::time_point now,
                                           absl::FunctionRef<void(const std::string&)> on_revoked) {
  Lease lease{.taker = holder, .expiry = now + lifetime_};
  size_t objects = 0;
  for (auto& share : by_rank) {
    objects += share.second.size();
    lease.shares.emplace(share.first, std::make_shared<Pins>(std::move(share.second)));
  }
  const auto share_of = [](const Tenants::value_type& each) {
    return ShareOfLimits(each.second.leases.size(), each.second.objects);
  };
  const auto own = tenants_.find(tenant);
  const size_t wanted = (own == tenants_.end() ? 0 : share_of(*own)) + ShareOfLimits(1, objects);
  while (ShareOfLimits(leases_.size() + 1, leased_objects_ + objects) > limits::kLeasedObjects) {
    const auto largest = std::ranges::max_element(tenants_, {}, share_of);
    if (largest == tenants_.end() || share_of(*largest) <= wanted) {
      return absl::ResourceExhaustedError(
          fmt::format("{} leases hold {} objects, which is the limit; release unused leases",
                      leases_.size(), leased_objects_));
    }
    on_revoked(largest->first);
    Erase(leases_.find(*largest->second.leases.begin()));
  }
  lease.tenant = tenants_.try_emplace(tenant).first;
  lease.tenant->second.leases.insert(next_id_);
  lease.tenant->second.objects += objects;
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
  CountOut(lease->second, share);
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
  for (const auto& [rank, share] : lease->second.shares) CountOut(lease->second, share);
  const Tenants::iterator tenant = lease->second.tenant;
  tenant->second.leases.erase(lease->first);
  if (tenant->second.leases.empty()) tenants_.erase(tenant);
  leases_.erase(lease);
}

void LeaseTable::CountOut(const Lease& lease, const Share& share) {
  leased_objects_ -= share->size();
  lease.tenant->second.objects -= share->size();
}

}  // namespace kvdepot::cache
