#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/synchronization/mutex.h>

#include <deque>
#include <map>

#include "server/tiers/disk/tokens.h"

namespace kvdepot::tiers::disk {

// What memory keeps of one index entry.
struct Listing {
  Key id{};
  Scope scope;
  Generation generation = 0;
  uint64_t bytes = 0;
  Provenance provenance;
  uint64_t position = 0;
  uint64_t checksum = 0;
  uint32_t slot = 0;
  uint32_t period = 0;  // In which it was last offered.
  uint32_t offer = 0;   // The number of that offer, if its tenant has a quota.
};

// What must change in the index before the records of one round are written.
struct Clearance {
  std::optional<uint64_t> start;  // The position at which the round began.
  std::vector<uint32_t> emptied;
  std::vector<std::pair<uint32_t, uint64_t>> kept;  // A slot, and its record's new position.
};

// Knows what a disk tier holds and where, and what to overwrite next. Does no I/O. Thread-safe,
// but only one thread at a time may place and add records.
//
// Writing goes round the ring, and steps over the records that were offered most recently. Such a
// record's position grows by the ring's size, so its bytes stay where they are. That approximates
// LRU without writing anything twice. Recency is counted in periods, each of which ends once a 64th
// of the ring has been offered in it.
//
// Invariants:
// - `ring_` is in the order of positions, and none of it has been overwritten.
// - Each slot belongs to one of `ring_`, or is in `free_slots_`.
// - `live_` points to those of `ring_` that are written, and not purged, damaged or replaced.
// - `weights_` adds up the live records by period, and has no zeros.
class Catalog {
 public:
  // How far a Sweep has come.
  struct Scan {
    uint64_t position = 0;
    Amount found;
  };
  enum class Room {
    kFound,
    kInNextRound,
    kNone,  // It is larger than the ring, or held records fill that.
  };

  Catalog(const Manifest& manifest, Tokens tokens, std::deque<Listing> listings);

  Generation GenerationOf(const Scope& scope) const;
  void Purge(Breadth breadth, const Scope& scope, uint64_t serial);
  Tokens tokens() const;

  std::optional<Listing> Find(const Key& id) const;
  // Makes the record the most recently offered. Returns false if it is not there, or is too old.
  bool Renew(const Key& id, uint32_t oldest);
  // See Tier::Hold.
  void Hold(bool hold);

  // What a record takes of the ring's bytes, given that it also takes a slot.
  uint64_t WeightOf(uint64_t bytes) const {
    return std::max(WholeBlocks(bytes), ring_bytes_ / slots_);
  }
  // Gives the listing the next position and a slot, if it finds room. The records in the way are
  // forgotten or stepped over, whatever it returns.
  Room Place(Listing& listing, Clearance& clearance);
  // Once its bytes are written. A record that was purged meanwhile is not found.
  void Add(const Listing& listing);

  // Returns false if that copy of the record had gone already.
  bool Forget(const Listing& listing);
  void ForgetAll();

  // Counts or forgets the next few records, and returns whether there are more. The slots of those
  // that it forgets are to be emptied, and for an erasure those of all dead records.
  bool ScanSome(const Sweep& sweep, Scan& scan, Clearance& clearance);
  // Moves `offset` up to `most_bytes` along the ring. Returns the position and bytes of the part
  // that it has passed if no live record lies there, or else no bytes.
  Listing NextGap(uint64_t& offset, uint64_t most_bytes) const;

  void SetQuota(const Key& tenant, std::optional<uint64_t> bytes);
  // See Tier::ShareOf.
  double ShareOf(uint64_t bytes, const Key& tenant) const;

  Amount usage() const;
  std::map<Scope, Amount> Holdings() const;

 private:
  struct Quota {
    uint64_t bytes = 0;
    Amount used;
    uint64_t held_bytes = 0;
    uint32_t offers = 0;
    std::deque<std::pair<Key, uint32_t>> order;  // Each offer's record and number. Some are stale.
  };

  // Null if the tenant has none.
  Quota* QuotaOf(const Listing& listing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddOffer(Listing& listing, Quota& quota) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Trim(Quota& quota) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsOverwritten(const Listing& listing) const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return listing.position + ring_bytes_ < next_position_;
  }
  bool IsLive(const Listing& listing) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Whether the records of later periods, with a new one of this weight, leave it protected.
  bool IsRecent(const Listing& listing, uint64_t weight) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // These two take the first of `ring_` out of the way.
  void StepOverFirst(Clearance& clearance) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DropFirst(Clearance& clearance) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Publish(Listing& listing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddWeight(Listing& listing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RemoveWeight(const Listing& listing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Withdraw(const Listing& listing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t ring_bytes_;
  const uint64_t slots_;
  const uint64_t most_tokens_;

  mutable absl::Mutex mutex_;
  Tokens tokens_ ABSL_GUARDED_BY(mutex_);
  std::deque<Listing> ring_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<Key, Listing*> live_ ABSL_GUARDED_BY(mutex_);
  uint64_t live_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<Scope, Amount> holdings_ ABSL_GUARDED_BY(mutex_);  // None is empty.
  std::map<Key, Quota> quotas_ ABSL_GUARDED_BY(mutex_);                  // By tenant.
  uint64_t next_position_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<uint32_t> free_slots_ ABSL_GUARDED_BY(mutex_);

  std::map<uint32_t, uint64_t> weights_ ABSL_GUARDED_BY(mutex_);
  uint64_t live_weight_ ABSL_GUARDED_BY(mutex_) = 0;
  uint32_t period_ ABSL_GUARDED_BY(mutex_) = 0;
  bool holding_ ABSL_GUARDED_BY(mutex_) = false;  // The present period is held, and does not end.
  uint64_t search_start_ ABSL_GUARDED_BY(mutex_) = 0;  // The position after the last placing.
  // After laps that found no gap, less is protected up to this position.
  uint64_t failed_laps_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t failed_laps_until_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::tiers::disk
