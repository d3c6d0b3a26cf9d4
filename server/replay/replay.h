#pragma once

#include "server/cache/cache.h"
#include "server/cache/chain.h"
#include "server/replay/trace.h"

namespace kvdepot::replay {

Key KeyOf(uint64_t id);
std::vector<Key> KeysOf(const Prompt& prompt);

// The daemon's own cache, over memory that is never touched. It starts empty. Times never go back.
class SimulatedPool {
 public:
  SimulatedPool(uint64_t bytes, cache::Policy::Name policy, bool may_decline = true);

  // Looks a prompt up, and stores what missed in steps, as chunked prefill does. Returns the hit.
  uint32_t Serve(const cache::Space& space, std::span<const Key> keys, double tokens_per_key,
                 cache::Time now);
  void Store(const cache::Space& space, const cache::Chain& chain, cache::Time now);

  bool has_lost_nothing() const;

 private:
  const uint64_t bytes_;
  const std::unique_ptr<std::byte[]> memory_;
  memory::Allocator allocator_;
  cache::Time now_ = 0;
  cache::Cache cache_;
  bool has_shed_ = false;
};

// Serves each prompt at its time. Returns the share of all blocks that were in their prompt's
// leading cached run.
double HitRate(const Trace& trace, uint64_t capacity_blocks, cache::Policy::Name policy,
               uint32_t block_tokens = 512);

}  // namespace kvdepot::replay
