#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "server/cache/cache.h"

namespace kvdepot::cache {

using Clock = std::chrono::steady_clock;

// Expiring pins on what lookups found. A lease belongs to an instance, and has a share for each
// rank that its lookup was about. At the limits on leases, the tenant that holds most gives way.
// Not thread-safe.
class LeaseTable {
 public:
  // Who is calling. Both numbers are unique in the daemon.
  struct Holder {
    uint64_t instance = 0;
    uint64_t attachment = 0;
    std::optional<uint32_t> rank;  // Unset for a scheduler.
  };

  // One rank's part of a lease. Its objects stay pinned until the last copy is gone.
  using Share = std::shared_ptr<const Pins>;
  using OnLoaded = std::function<void(const absl::Status&)>;

  // Ids count up from `first_id`. Choose it at random, so that a lease from before a restart is
  // not taken for a new one.
  LeaseTable(std::chrono::milliseconds lifetime, uint64_t first_id)
      : lifetime_(lifetime), next_id_(first_id) {}

  // Of new leases. After it has been shortened, none expires before the older ones do.
  std::chrono::milliseconds lifetime() const { return lifetime_; }
  void SetLifetime(std::chrono::milliseconds lifetime) { lifetime_ = lifetime; }

  // `now` never goes back. If there is no room, it ends the oldest leases of any tenant that holds
  // more than this one would, and calls `on_revoked` with that tenant's name.
  absl::StatusOr<uint64_t> Grant(const std::string& tenant, const Holder& holder,
                                 std::map<uint32_t, Pins> by_rank, Clock::time_point now,
                                 absl::FunctionRef<void(const std::string&)> on_revoked);
  // Requires that the lease exists. The loads under it call this as they end.
  void SetOnLoaded(uint64_t id, OnLoaded on_loaded) {
    leases_.at(id).on_loaded = std::move(on_loaded);
  }
  const OnLoaded& on_loaded(uint64_t id) const { return leases_.at(id).on_loaded; }
  void Expire(Clock::time_point now);

  // All three fail, and change nothing, unless the holder's instance still has what is named.
  absl::StatusOr<Share> FindShare(const Holder& holder, uint64_t id) const;
  absl::Status ReleaseShare(const Holder& holder, uint64_t id);
  absl::Status Release(const Holder& holder, uint64_t id);

  // Ends the leases that the holder took, and its shares of others.
  void Forget(const Holder& holder);

  size_t size() const { return leases_.size(); }

 private:
  struct Holdings {
    absl::btree_set<uint64_t> leases;  // Never empty.
    size_t objects = 0;
  };
  using Tenants = std::map<std::string, Holdings>;

  struct Lease {
    Tenants::iterator tenant;
    Holder taker;
    Clock::time_point expiry;
    std::map<uint32_t, Share> shares;  // By rank; never empty.
    OnLoaded on_loaded;
  };
  using Leases = std::map<uint64_t, Lease>;  // By id, which is also by expiry.

  void Erase(Leases::iterator lease);
  void CountOut(const Lease& lease, const Share& share);

  std::chrono::milliseconds lifetime_;
  uint64_t next_id_;
  Tenants tenants_;
  Leases leases_;
  size_t leased_objects_ = 0;
};

}  // namespace kvdepot::cache
