#pragma once

#include <span>
#include <vector>

#include "server/cache/admission.h"

namespace kvdepot::cache {

// The limit under which nothing more could be evicted.
enum class Shortage { kNone, kPool, kIndex, kQuota };

// What became of a store's objects.
struct StoreTally {
  uint32_t stored = 0;
  uint32_t present = 0;
  uint32_t skipped = 0;  // Also those that a full pool has declined.
  uint32_t shed = 0;
  uint64_t stored_bytes = 0;  // As the worker holds them.
  Shortage shortage = Shortage::kNone;
};

// Adds one chain to the cache, a batch at a time: reserve, fill, publish.
//
// A reservation holds memory but not the key, so a stalled writer keeps nobody from reading or
// writing; the first to publish a key wins. The writer pins its own prefix, and so sheds its tail
// rather than evict its head. After a purge of its spaces or its salt it sheds all that is left. A
// full pool may also decline the rest of the chain, if that is worth less than what it would evict.
//
// The ranks of one instance store a replicated space's chunks at the same moment. The first to
// begin claims them, and the others leave them to it, so one copy crosses PCIe. Not thread-safe.
class Writer {
 public:
  // What an object's memory is for.
  struct Need {
    uint32_t chunk;
    uint32_t space;
    bool coded = false;
  };
  struct Reservation : Need {
    memory::Allocation bytes;
    // See Object.
    bool is_private = false;
    bool gpu_only = false;
    std::optional<uint32_t> stored_at;  // If that was not when this writer began.
  };
  // Says something of this chunk in this space.
  using Predicate = absl::FunctionRef<bool(size_t space, uint32_t chunk)>;

  // The cache must outlive the writer. The spaces are of one tenant. Memory on NUMA node `node` is
  // preferred.
  Writer(Cache& cache, std::span<const Space> spaces, Chain chain, int node);
  ~Writer();

  // Shortens a fetched chain. Only before the first Reserve.
  void EndAt(uint32_t chunks) { chain_.keys.resize(chunks); }

  // The first that Reserve has not dealt with.
  uint32_t next_chunk() const { return next_chunk_; }
  bool done() const { return next_chunk_ == chain_.keys.size(); }

  uint64_t remaining_bytes() const { return (chain_.keys.size() - next_chunk_) * chunk_bytes_; }

  // Reserves room for what the cache lacks of the next chunks: at least one chunk, and then as
  // many as stay within `max_bytes`. The caller says which it `has`, and which will be `coded`.
  std::vector<Reservation> Reserve(
      uint64_t max_bytes, Predicate has, Predicate coded = [](size_t, uint32_t) { return false; });
  // For objects whose reservations were dropped.
  std::vector<Reservation> ReserveAgain(std::span<const Need> needs);

  // Makes filled reservations visible. Dropping them instead frees their memory. If any is
  // `gpu_only`, the result has an entry for each: its new object if that is so, or else null.
  Pins Publish(std::vector<Reservation> batch);

  const StoreTally& tally() const { return tally_; }

 private:
  void Begin() ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  void Claim(Predicate has) ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  std::vector<Reservation> Allocate(std::span<const Need> needs)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  bool IsPurged(const Shelf& shelf) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  // Counts an object that is not stored, and notes why for the lookups that will miss it.
  void Forgo(uint32_t chunk, Loss::Cause cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  // If it does not, counts why.
  bool NeedsCopy(uint32_t space, uint32_t chunk, Predicate has)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  bool UseIfPresent(const Shelf& shelf, uint32_t chunk)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  bool MakeRoomToPublish(const Tenant& tenant, uint64_t bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  // Takes over one pin of the object, and gives it its place in the order of eviction.
  void Settle(Object& object, uint32_t chunk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);
  // Keeps what a window needs from before the chain in order to resume at `point`.
  void KeepEarlierChunks(const Shelf& shelf, uint32_t point)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(cache_.mutex_);

  Cache& cache_;
  OpenShelves shelves_;  // One for each space.
  Chain chain_;
  Admission admission_{cache_, shelves_, chain_};
  const int node_;
  const Provenance provenance_ = Provenance::Now(chain_.salt);
  uint32_t epoch_ = 0;
  uint64_t chunk_bytes_ = 0;

  Time now_ = 0;
  std::vector<Kind> kinds_;              // For each chunk.
  std::vector<uint32_t> resume_points_;  // In chunks from the start of the chain.
  uint32_t next_chunk_ = 0;
  // By space and chunk: the objects that this writer has claimed, and that others had.
  std::vector<std::pair<uint32_t, uint32_t>> claimed_;
  absl::flat_hash_set<std::pair<uint32_t, uint32_t>> left_to_others_;

  Pins pins_;
  StoreTally tally_;
};

}  // namespace kvdepot::cache
