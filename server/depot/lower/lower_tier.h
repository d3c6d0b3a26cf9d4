#pragma once

#include <thread>

#include "server/depot/lower/generations.h"

namespace kvdepot::depot {

// One tier below the host pool, and the thread that writes to it behind the workers' backs. It is
// offered what is stored, and again what is hit, so that it forgets the least recently used.
// Thread-safe.
class LowerTier {
 public:
  struct Report : tiers::Tier::Report {
    uint64_t hit_tokens = 0;
  };

  // A `shared` tier is one that other daemons purge. It pins at most `batch_bytes`, or one object.
  LowerTier(std::unique_ptr<tiers::Tier> tier, bool shared, cache::Cache& cache,
            uint64_t batch_bytes);
  ~LowerTier() { stopping_ = true; }

  // Writes the first objects that `events` name, as far as they are still cached, and drops those
  // events from the front.
  tiers::Tally WriteBatch(std::span<const cache::Event>& events, tiers::WriteMode mode,
                          absl::Time deadline);

  tiers::Tier& tier() { return *tier_; }
  Generations& generations() { return generations_; }
  bool shared() const { return shared_; }

  void CountHit(uint64_t tokens) { hit_tokens_ += tokens; }
  Report GetReport() const;

 private:
  void Run();

  const std::unique_ptr<tiers::Tier> tier_;
  const bool shared_;
  cache::Cache& cache_;
  const uint64_t batch_bytes_;
  Generations generations_;
  cache::EventFeed::Reader offers_;

  std::atomic<uint64_t> hit_tokens_ = 0;
  std::atomic<uint64_t> unwritten_ = 0;  // Offers that never reached the tier.
  std::atomic<bool> stopping_ = false;
  std::jthread thread_;
};

}  // namespace kvdepot::depot
