#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "server/cache/cache.h"
#include "server/depot/insight/request_feed.h"
#include "server/depot/insight/totals.h"
#include "server/replay/sample.h"

namespace kvdepot::depot {

// How much is remembered for operators. From a pool of 16 MiB on, it takes less than 1% as much
// memory as the pool.
struct ObserverLimits {
  explicit ObserverLimits(uint64_t pool_bytes);

  size_t losses;
  size_t lookups;
  size_t prompts;
  size_t sample_bytes;
};

// Sees every lookup and store, and keeps what an operator may ask about them. Not thread-safe.
class Observer {
 public:
  using Record = std::shared_ptr<const LookupRecord>;

  // The cache must outlive it.
  Observer(const cache::Cache& cache, uint64_t pool_bytes, bool has_lower_tiers);

  // `prompt_id` is 0 unless the keys begin the prompt. If all of them were never seen, it finds out
  // whether another identity has the prompt.
  Record OnLookup(std::shared_ptr<LookupRecord> lookup, std::span<const Key> keys,
                  uint64_t prompt_id);
  void OnStore(const std::shared_ptr<const Profile>& profile, const Key* parent,
               std::span<const Key> keys);

  // Gets the lookups from now on, for as long as the caller keeps it.
  std::shared_ptr<RequestFeed> OpenFeed();

  const std::deque<Record>& recent() const { return recent_; }  // The oldest first.
  Totals& totals() { return totals_; }
  const replay::Sample& sample() const { return sample_; }

 private:
  // The last identity that is known to have asked for or stored a prompt.
  struct Owner {
    uint64_t prompt = 0;
    Key first_key{};
    std::shared_ptr<const Profile> profile;
  };

  // The hash of a prompt within its tenant and model, and its place in `owners_`.
  std::pair<uint64_t, Owner&> OwnerOf(const Profile& profile, uint64_t prompt_id);
  bool StillHas(const Owner& owner) const;
  const LookupRecord* FirstTryOf(const LookupRecord& second) const;

  const cache::Cache& cache_;
  const bool has_lower_tiers_;
  const ObserverLimits limits_;
  std::deque<Record> recent_;
  std::vector<Owner> owners_{limits_.prompts};
  Totals totals_;
  replay::Sample sample_;
  std::vector<std::weak_ptr<RequestFeed>> feeds_;
};

}  // namespace kvdepot::depot
