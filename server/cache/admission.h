#pragma once

#include "server/cache/cache.h"
#include "server/cache/chain.h"

namespace kvdepot::cache {

// Decides, batch by batch, whether a full pool takes one writer's chain or declines the rest of it.
// It declines what is worth less than what would be evicted, what cannot be hit because its parent
// is missing, and what would evict another rank's part of the same prompt. It never declines what a
// hint retains. Every call requires the cache's lock.
class Admission {
 public:
  // All three must outlive it.
  Admission(Cache& cache, const OpenShelves& shelves, const Chain& chain)
      : cache_(cache), shelves_(shelves), chain_(chain) {}

  // Between these two, a chain that continues this one counts as having its parent.
  void Announce();
  void Withdraw();

  // For the next batch, which begins with this key and takes `bytes`. Once false, always false.
  bool Admits(const Key& key, uint64_t bytes, Kind kind);

 private:
  bool LacksParent() const;
  bool IsOfThisPrompt(const Object& object) const;

  Cache& cache_;
  const OpenShelves& shelves_;
  const Chain& chain_;
  bool is_announced_ = false;
  bool has_declined_ = false;
};

}  // namespace kvdepot::cache
