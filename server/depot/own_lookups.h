#pragma once

#include <absl/container/flat_hash_map.h>

#include <bitset>
#include <memory>
#include <vector>

#include "common/limits.h"
#include "server/cache/policy/policy.h"
#include "server/depot/requests.h"

namespace kvdepot::depot {

// Recognises the lookups that the ranks of one instance make, each for itself, of one request. The
// first stands for all in the statistics and the eviction policy. Not thread-safe.
class OwnLookups {
 public:
  struct Request {
    bool is_repeat() const { return ranks.count() > 1; }

    std::bitset<limits::kRanks> ranks;  // That have asked.
    std::vector<cache::Kind> kinds;     // What the policy made of the first lookup.
  };

  // A rank that asks the same again begins a new request. One is forgotten once `local_ranks` have
  // asked.
  std::shared_ptr<Request> Add(const LookupRequest& lookup, uint32_t rank, size_t local_ranks) {
    const uint64_t id = absl::HashOf(lookup.request_id, lookup.keys.size(),
                                     lookup.keys.empty() ? lookup.parent : lookup.keys.back());
    std::shared_ptr<Request> request = requests_[id];
    if (request == nullptr || request->ranks[rank]) request = std::make_shared<Request>();
    request->ranks.set(rank);
    requests_.erase(id);
    if (requests_.size() >= kMostRequests) requests_.clear();
    if (request->ranks.count() < local_ranks) requests_.emplace(id, request);
    return request;
  }

 private:
  // It is reached only if some rank has stopped asking.
  static constexpr size_t kMostRequests = 1024;

  absl::flat_hash_map<uint64_t, std::shared_ptr<Request>> requests_;
};

}  // namespace kvdepot::depot
