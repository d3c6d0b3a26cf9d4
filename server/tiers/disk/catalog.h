#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <deque>

#include "server/tiers/disk/tokens.h"

namespace kvdepot::tiers::disk {

// What memory keeps of one index entry.
struct Listing {
  Key id{};
  Scope scope;
  Generation generation = 0;
  uint64_t bytes = 0;
  uint64_t position = 0;
  uint64_t checksum = 0;
  uint32_t slot = 0;
};

// Knows what a disk tier holds and where, and what to overwrite next. Does no I/O. Thread-safe,
// but only one thread at a time may place and add records.
//
// Invariants:
// - `ring_` is in the order of positions, and none of it has been overwritten.
// - `live_` points to those of `ring_` that are not purged, damaged or replaced.
class Catalog {
 public:
  struct Usage {
    uint64_t records = 0;
    uint64_t bytes = 0;
  };

  Catalog(const Manifest& manifest, Tokens tokens, std::deque<Listing> listings);

  Generation GenerationOf(const Scope& scope) const;
  void Purge(Breadth breadth, const Scope& scope);
  Tokens tokens() const;

  std::optional<Listing> Find(const Key& id) const;
  // Whether the record is there, and not in the last quarter of its time.
  bool IsFresh(const Key& id) const;

  // Gives the listing the next position and slot. Forgets the oldest records, as far as they are
  // in the way, and appends their slots to `emptied`.
  void Place(Listing& listing, std::vector<uint32_t>& emptied);
  // In the order of placing. A record that was purged meanwhile is not found.
  void Add(const Listing& listing);

  // Returns false if that copy of the record had gone already.
  bool Forget(const Listing& listing);
  void ForgetAll();

  Usage usage() const;

 private:
  bool IsOverwritten(const Listing& listing) const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return listing.position + ring_bytes_ < next_position_;
  }
  void Publish(const Listing& listing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Withdraw(const Listing& listing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t ring_bytes_;
  const uint64_t slots_;
  const uint64_t most_tokens_;

  mutable absl::Mutex mutex_;
  Tokens tokens_ ABSL_GUARDED_BY(mutex_);
  std::deque<Listing> ring_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Key, const Listing*> live_ ABSL_GUARDED_BY(mutex_);
  uint64_t live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t next_position_ ABSL_GUARDED_BY(mutex_) = 0;
  uint32_t next_slot_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::tiers::disk
