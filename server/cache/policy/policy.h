#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvdepot/key.h"

namespace kvdepot::cache {

// The cache's time, in nanoseconds since its start. No two uses have the same.
using Time = uint64_t;

// The policy values all chunks of one kind and age alike.
using Kind = uint16_t;
inline constexpr Kind kUnknownKind = 0;  // Such a chunk goes when it is the least recently used.

// Sorts chunks into kinds, and chooses what to evict. Not thread-safe.
//
// Equal keys are one chunk only within one `scope`, whichever rank or group they are stored for.
class Policy {
 public:
  enum class Name { kAdaptive, kLru };

  // What the cache has for a lookup, in chunks, and whose lookup it is.
  struct Found {
    size_t hit = 0;
    size_t host_hit = 0;   // Without a lower tier's help, and even if it lacks a window or a state.
    size_t held = 0;       // Of all the scope's prompts.
    uint64_t session = 0;  // 0 if the engine names none.
  };
  // What a store has added.
  struct Shares {
    double of_pool = 0;
    double of_limit = 0;  // Of its tenant's quota, or the pool if that is less.
  };
  struct Candidate {
    // An object on the NUMA node where room is wanted counts as older, and as worth less, by this
    // factor. So a GPU mostly stores to its own node, and yet an idle node's memory is not lost.
    double bias() const { return near ? 4.0 / 3 : 1; }

    Time last_use;
    Kind kind;
    bool near;
  };

  static std::unique_ptr<Policy> Create(Name name);
  virtual ~Policy() = default;

  // The new kind of each chunk, or none if they stay as they are.
  virtual std::vector<Kind> OnLookup(uint64_t scope, std::span<const Key> keys, const Found& found,
                                     Time now) = 0;
  // The kind of each chunk, for the objects that are new. `parent` is null at a prompt's start.
  virtual std::vector<Kind> OnStore(uint64_t scope, const Key* parent, std::span<const Key> keys,
                                    Time now) = 0;
  virtual void OnPublish(uint64_t scope, const Shares& shares, Time now) = 0;

  // Returns the index of the one to evict. Requires at least one.
  virtual size_t Choose(std::span<const Candidate> candidates, Time now) const = 0;

 protected:
  static size_t Oldest(std::span<const Candidate> candidates, Time now);
};

// As settings and flags spell them, in the order of Policy::Name. The first is the default.
inline std::vector<std::string> PolicyNames() { return {"adaptive", "lru"}; }

}  // namespace kvdepot::cache
