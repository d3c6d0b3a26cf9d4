#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvdepot/key.h"
#include "server/cache/policy/kind.h"

namespace kvdepot::cache {

// The cache's clock runs as objects are stored, so that idle hours age nothing and no policy needs
// a constant in seconds. Storing a pool's worth takes this long. Each use adds a tick, for order.
inline constexpr uint64_t kTicksPerPool = uint64_t{1} << 32;

// Sorts chunks into kinds, and chooses which kind gives up its least recently used object. Not
// thread-safe.
//
// Equal keys are one chunk only within one `scope`, whichever rank or group they are stored for.
class Policy {
 public:
  enum class Name { kAdaptive, kLru };
  struct Candidate {
    // An object on the NUMA node where room is wanted counts as older by a third. So a GPU mostly
    // stores to its own node, and yet an idle node's memory is not lost to the others.
    double AgeAt(uint64_t now) const {
      return static_cast<double>(now - std::min(now, last_use)) * (near ? 4.0 / 3 : 1);
    }

    uint64_t last_use;
    Kind kind;
    bool near;
  };

  static std::unique_ptr<Policy> Create(Name name);
  virtual ~Policy() = default;

  // The new kinds of at least the first `hit` chunks, or none if they stay as they are.
  virtual std::vector<Kind> OnLookup(uint64_t scope, std::span<const Key> keys, size_t hit) = 0;
  // The kind of each chunk, for the objects that are new. `parent` is null at a prompt's start.
  virtual std::vector<Kind> OnStore(uint64_t scope, const Key* parent,
                                    std::span<const Key> keys) = 0;

  // `now` never goes back.
  virtual void Advance(uint64_t now) = 0;

  // Returns the index of the one to evict. Requires at least one.
  virtual size_t Choose(std::span<const Candidate> candidates) const = 0;
};

// As settings and flags spell them, in the order of Policy::Name. The first is the default.
inline std::vector<std::string> PolicyNames() { return {"adaptive", "lru"}; }

}  // namespace kvdepot::cache
