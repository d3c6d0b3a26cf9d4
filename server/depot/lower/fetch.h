#pragma once

#include "server/cache/writer.h"
#include "server/depot/lower/lower_tier.h"

namespace kvdepot::depot {

// Brings what one lookup needs from the lower tiers into the host pool. The steps run in order, on
// any threads; each returns whether the next is worth taking. Not thread-safe.
class Fetch {
 public:
  struct Request {
    std::vector<cache::Space> spaces;  // Of every rank, each once. Not empty.
    std::vector<Key> keys;
    absl::Time deadline;
  };

  // The cache and the tiers, nearest first, must outlive it.
  Fetch(cache::Cache& cache, std::span<const std::unique_ptr<LowerTier>> tiers, Request request);

  // Whether the host pool lacks something, and a tier is up. Does not wait.
  bool Survey();
  // Whether the tiers seem to have a longer hit.
  bool Locate();
  // What it brings stays pinned while this lives.
  void Read();

  // Credits each tier with the chunks of the final hit that it was the farthest source of.
  void CountHit(uint32_t chunks, uint32_t chunk_tokens) const;

  // The first chunk that has been read from a tier; beyond the keys if none has.
  uint32_t host_hit() const;

  const std::vector<Key>& keys() const { return request_.keys; }
  absl::Time deadline() const { return request_.deadline; }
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
  // Notes which of them the tiers have. Returns whether they have all.
  bool Ask(std::vector<Place> places, absl::Duration patience);
  // Returns the reservations that have been filled.
  std::vector<cache::Writer::Reservation> Fill(std::vector<cache::Writer::Reservation> batch);

  cache::Cache& cache_;
  const std::span<const std::unique_ptr<LowerTier>> tiers_;
  const Request request_;

  std::vector<Source> sources_;
  std::vector<bool> coded_;                                // The form in which each source has it.
  std::vector<std::optional<Generations::Stamp>> stamps_;  // Unset for a tier that is left out.
  uint32_t hit_ = 0;                                       // The best that is known to be possible.
  std::optional<cache::Writer> writer_;
  std::vector<Source> read_from_;  // For each chunk.
};

}  // namespace kvdepot::depot
