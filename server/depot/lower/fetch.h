#pragma once

#include "server/cache/writer.h"
#include "server/depot/insight/miss_reason.h"
#include "server/depot/lower/abandoned.h"
#include "server/depot/lower/lower_tier.h"

namespace kvdepot::depot {

// Brings what one lookup or prefetch hint needs from the lower tiers into the host pool. The steps
// run in order, on any threads; each returns whether the next is worth taking. Not thread-safe.
class Fetch {
 public:
  struct Request {
    std::vector<cache::Space> spaces;  // Of every rank, each once. Not empty.
    std::vector<Key> keys;
    uint32_t chunk_tokens = 0;
    absl::Time deadline;
    double prefill_tokens_per_second = 0;  // 0 if it is not known.
    bool is_hint = false;
    std::function<bool()> is_cancelled;
    uint32_t salt = 0;
  };
  struct Loss {
    Abandoned reason;
    uint64_t tokens;
  };

  // What it has learnt of the chunks that it did not bring.
  struct Findings {
    uint32_t located_chunks = 0;                   // The hit that the tiers seemed to have.
    uint32_t shared_chunks = 0;                    // The same, had no window or state been missing.
    std::optional<Abandoned> abandoned;            // After it had located a longer hit,
    std::optional<Abandoned> abandoned_unlocated;  // or before.
    bool has_expired_copy = false;
    bool has_tier_down = false;
  };

  // The cache and the tiers, nearest first, must outlive it.
  Fetch(cache::Cache& cache, std::span<const std::unique_ptr<LowerTier>> tiers, Request request);

  // Whether the host pool lacks something, and a tier is up. Does not wait.
  bool Survey();
  // Whether the tiers seem to have a longer hit.
  bool Locate();
  // Repeat it while it returns true. What it brings stays pinned while this lives.
  bool ReadBatch();

  // In place of the next step.
  void Abandon(Abandoned reason) { abandoned_ = reason; }
  void AbandonAtDeadline();

  // For the next step. It is the request's, or else the time by which the engine would have
  // recomputed what is left, had it begun when the last step ended.
  absl::Time deadline() const;
  // After Locate: the chunk with which the next batch begins, and whether it has one to read.
  const Key& next_key() const { return keys()[next_chunk()]; }
  bool Needs(const Key& key) const { return to_read_.contains(key); }

  // The last step. Returns nothing unless it was given up, and the host pool may have less than the
  // tiers. The rest is for afterwards.
  std::optional<Loss> Finish();
  const Findings& findings() const { return findings_; }
  uint32_t CachedChunks() const { return cache_.CachedChunks(request_.spaces, keys()); }

  // Credits each tier with the chunks of the final hit that it was the farthest source of.
  ByHitTier CountHit(uint32_t chunks) const;

  // The first chunk that has been read from a tier; beyond the keys if none has.
  uint32_t host_hit() const;

  const std::vector<Key>& keys() const { return request_.keys; }
  size_t objects() const { return request_.keys.size() * request_.spaces.size(); }

 private:
  // The index of a tier, or one of these.
  using Source = int8_t;
  static constexpr Source kHost = -1;
  static constexpr Source kNowhere = -2;

  struct Place {
    uint32_t space;
    uint32_t chunk;
    bool coded = false;
  };

  size_t IndexOf(size_t space, uint32_t chunk) const { return space * keys().size() + chunk; }
  Source& SourceOf(size_t space, uint32_t chunk) { return sources_[IndexOf(space, chunk)]; }
  uint32_t HitWithin(uint32_t chunks);
  // What is nowhere so far, in some chunks.
  std::vector<Place> Lacking(ChunkRange chunks, bool only_full_attention);
  // A tier files a coded object apart from a plain one, and may have either.
  std::vector<Place> InEachForm(std::span<const Place> places) const;
  tiers::Record RecordOf(const Generations::Stamp& stamp, const Place& place) const;
  // Notes which of them the tiers have. Returns whether they have all. A tier that does not answer
  // the first question promptly is taken to be down.
  bool Ask(std::vector<Place> places, bool is_first);
  // Notes what there is to read.
  void Plan();
  uint32_t next_chunk() const { return std::max(first_to_read_, writer_->next_chunk()); }
  // Of the chunks that would not hit if it stopped now. Infinite if the prefill rate is unknown.
  absl::Duration RecomputeTime() const;
  // If it is not, notes why.
  bool IsWorthGoingOn();
  void NoteCopies(std::span<const Provenance> copies, uint32_t oldest);
  // Leaves out the tiers that have been purged since Survey.
  void CheckGenerations();
  // Returns the reservations that have been filled.
  std::vector<cache::Writer::Reservation> Fill(std::vector<cache::Writer::Reservation> batch,
                                               absl::Time deadline);

  cache::Cache& cache_;
  const std::span<const std::unique_ptr<LowerTier>> tiers_;
  const Request request_;

  std::vector<Source> sources_;
  std::vector<bool> coded_;                                // The form in which each source has it.
  std::vector<std::optional<Generations::Stamp>> stamps_;  // Unset for a tier that is left out.
  uint32_t hit_ = 0;                                       // The best that is known to be possible.
  uint32_t surveyed_hit_ = 0;                              // What the host pool had at first.
  std::optional<cache::Writer> writer_;
  absl::Time last_step_ = absl::Now();
  std::optional<Abandoned> abandoned_;
  Findings findings_;

  // From Locate on.
  absl::flat_hash_set<Key> to_read_;
  uint32_t first_to_read_ = 0;
  std::vector<std::vector<uint64_t>>
      bytes_from_;                 // By tier: what it has to read from each chunk on.
  std::vector<Source> read_from_;  // For each chunk.
};

}  // namespace kvdepot::depot
