#pragma once

#include <absl/container/flat_hash_map.h>

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "server/cache/policy/policy.h"

namespace kvdepot::replay {

// A small trace of the latest traffic, from which pools of other sizes can be simulated.
//
// A chunk is sampled by the hash of its key, so it is in the sample either always or never, and the
// sampled chunks of a prompt are a shorter prompt with the same pattern of reuse. The rate makes
// the pool hold up to 4,096 of them. Not thread-safe.
class Sample {
 public:
  // Where keys come from. Equal keys are one chunk only within one `scope`.
  struct Source {
    uint32_t scope = 0;
    uint64_t chunk_bytes = 0;
    uint32_t chunk_tokens = 0;
  };
  // A lookup, whose misses are then stored; or the store of what its request generated.
  struct Step {
    cache::Time time = 0;
    uint64_t asked_tokens = 0;  // Sampled or not, also of the lookups before it that have no step.
    uint32_t scope = 0;
    float bytes_per_id = 0;  // These two are what a sampled chunk stands for.
    float tokens_per_id = 0;
    uint32_t ids = 0;
    uint32_t last_node = 0;
    uint32_t position = 0;  // These two are for a store.
    uint32_t parent = 0;
    bool is_store = false;
  };
  // The ids are a tree, since most requests repeat an earlier one and add a little.
  struct Block {
    struct Node {
      uint32_t id = 0;
      uint32_t before = 0;  // An index in `nodes`.
    };

    std::vector<uint64_t> IdsOf(const Step& step) const;
    size_t bytes() const { return steps.size() * sizeof(Step) + nodes.size() * sizeof(Node); }

    std::vector<Step> steps;
    std::vector<Node> nodes{Node()};  // The first is the root.
  };
  using Blocks = std::vector<std::shared_ptr<const Block>>;

  Sample(uint64_t pool_bytes, size_t most_bytes);

  void AddLookup(const Source& source, std::span<const Key> keys);
  // Only what goes on from the end of a recent lookup is kept. `parent` is null at a prompt's
  // start.
  void AddStore(const Source& source, const Key* parent, std::span<const Key> keys);

  // The oldest first. They never change.
  Blocks Snapshot() const;
  // The pool's bytes that a sampled chunk stands for, unless it is larger itself.
  double unit_bytes() const { return unit_bytes_; }

 private:
  // Where a request's chain has come to.
  struct End {
    uint64_t hash = 0;  // Of its last key, sampled or not.
    uint32_t position = 0;
    uint32_t last_id = 0;
  };

  void Add(const Source& source, std::span<const Key> keys, Step step);
  End& EndAt(uint64_t hash) { return ends_[hash % ends_.size()]; }

  const size_t block_bytes_;
  const double unit_bytes_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::deque<std::shared_ptr<const Block>> full_;
  Block open_;
  absl::flat_hash_map<uint32_t, uint32_t> open_nodes_;  // The latest with each id.
  std::vector<End> ends_;
  uint64_t unrecorded_tokens_ = 0;
};

// The hit rates that pools of other sizes would have had.
struct Curve {
  struct Point {
    uint64_t pool_bytes = 0;
    uint64_t hit_tokens = 0;
    bool holds_everything = false;
  };

  uint64_t lookup_tokens = 0;
  uint64_t seconds = 0;  // From the first step to the last.
  std::vector<Point> points;
};

struct Simulation {
  Sample::Blocks blocks;
  double unit_bytes = 0;
  cache::Policy::Name policy = cache::Policy::Name::kAdaptive;
  bool may_decline = true;
};

// Replays the sample through the daemon's own cache, once for each size. Takes seconds, and stops
// early once `is_wanted` returns false.
Curve Simulate(const Simulation& simulation, std::span<const uint64_t> pool_bytes,
               const std::function<bool()>& is_wanted);

}  // namespace kvdepot::replay
