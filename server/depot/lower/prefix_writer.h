#pragma once

#include <absl/container/node_hash_map.h>

#include "server/depot/lower/backlog.h"
#include "server/depot/lower/generations.h"
#include "server/depot/lower/write_counts.h"

namespace kvdepot::depot {

// Writes offered objects to one tier by one rule: a chunk is written only behind a parent that the
// tier was recently seen to have. If that is not known, the ancestors are offered first, from the
// first chunk on and in all ranks, which renews those that the tier has and writes the others. What
// follows a dropped chunk is dropped too. Not thread-safe.
class PrefixWriter {
 public:
  // All three must outlive it. A `shared` tier is one that other daemons purge. It pins at most
  // `batch_bytes` and one more chunk.
  PrefixWriter(tiers::Tier& tier, const Generations& generations, cache::Cache& cache, bool shared,
               uint64_t batch_bytes);

  void Offer(const cache::EventFeed::Batch& offers);
  bool idle() const { return backlog_.empty(); }
  // Settles the next few chunks.
  void WriteBatch(absl::Time deadline);

  // Puts the chunks of these objects ahead of all offers, the most recently used first. Until the
  // flush ends, writes go past the budget, and none overwrites an earlier one.
  void BeginFlush(std::span<const cache::Event> objects);
  void EndFlush();

  WriteCounts counts() const;

 private:
  // What is known of a chunk that has had its turn.
  struct Known {
    uint32_t prompt = 0;  // These two are for tiers::Placement.
    uint32_t branch = 0;
    std::optional<Key> first_child;  // It goes on with the branch, and any other starts one.
    std::optional<Fate> gap;  // If the tier lacks it or an ancestor: the fate of what follows.
    uint64_t version = 0;     // Of its stamp.
    uint32_t renewal_round = 0;
    uint32_t retry_round = 0;
  };
  struct Model;
  struct Step;
  struct Batch;

  // Makes old knowledge lapse, when it is time.
  void AdvanceRounds();
  bool IsCurrent(const ChunkId& id, const Model& model) const;
  const Model& ModelOf(const Key& name_space, uint32_t salt, Batch& batch);

  // The stages of a batch.
  void TakeNext(Backlog::Run& run, Batch& batch);
  void AddStep(Backlog::Run& run, const ChunkId& id, Known* parent, Batch& batch);
  void AskForUnwritable(Batch& batch, absl::Time deadline);
  void Write(Batch& batch, absl::Time deadline);

  tiers::Tier& tier_;
  const Generations& generations_;
  cache::Cache& cache_;
  const bool shared_;
  const uint64_t batch_bytes_;

  Backlog backlog_;
  WriteCounts counts_;
  bool flushing_ = false;
  bool behind_ = false;  // Offers have been lost since the backlog was last empty.

  absl::node_hash_map<ChunkId, Known> known_;
  uint32_t renewal_round_ = 0;  // That a tier has a chunk holds for one of these.
  uint32_t retry_round_ = 0;    // That it lacks one holds for one of these.
  absl::Time renewal_began_ = absl::Now();
  absl::Time retry_began_ = absl::Now();
  double share_written_ = 0;  // In this renewal round.
  uint64_t failures_ = 0;     // The tier's, when that began.
};

}  // namespace kvdepot::depot
