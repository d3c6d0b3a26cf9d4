#pragma once

#include <absl/synchronization/notification.h>

#include <thread>

#include "server/depot/lower/prefix_writer.h"
#include "server/depot/lower/read_rate.h"
#include "server/depot/progress.h"

namespace kvdepot::depot {

// One tier below the host pool, with a thread for write-behind. It is offered what is stored, and
// again what is hit, so that it forgets the least recently used. Thread-safe.
class LowerTier {
 public:
  struct Report : tiers::Tier::Report {
    uint64_t hit_tokens = 0;
    double read_bytes_per_second = 0;
    WriteCounts writes;
  };

  // A `shared` tier is one that other daemons purge. It pins about `batch_bytes` at most.
  LowerTier(std::unique_ptr<tiers::Tier> tier, bool shared, cache::Cache& cache,
            const PurgeLog& log, uint64_t batch_bytes);
  ~LowerTier() { stopping_.Notify(); }

  // Writes the chunks of `objects` in their order, and all that has been offered. Adds to
  // `milestone`, and stops at the first fault. Write-behind waits meanwhile.
  absl::Status Flush(std::span<const cache::Event> objects, Milestone& milestone,
                     const Progress& progress, absl::Time deadline);

  // As the tier's own, and measures its speed.
  std::vector<bool> Read(std::span<const tiers::Record> records, absl::Time deadline);
  const ReadRate& read_rate() const { return read_rate_; }

  tiers::Tier& tier() { return *tier_; }
  Generations& generations() { return generations_; }
  bool shared() const { return shared_; }

  void CountHit(uint64_t tokens) { hit_tokens_ += tokens; }
  Report GetReport() const;

 private:
  void WriteBehind();
  // Takes all that the feed has, having waited so long for the first, and publishes the counts.
  void TakeOffers(absl::Duration wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(writer_mutex_);
  void PublishCounts() ABSL_EXCLUSIVE_LOCKS_REQUIRED(writer_mutex_);

  const std::unique_ptr<tiers::Tier> tier_;
  const bool shared_;
  const cache::EventFeed& feed_;
  Generations generations_;
  std::atomic<uint64_t> hit_tokens_ = 0;
  ReadRate read_rate_;

  std::atomic<int> flushes_ = 0;  // Running or waiting. The lock is not fair to them.
  absl::Mutex writer_mutex_;
  cache::EventFeed::Reader offers_ ABSL_GUARDED_BY(writer_mutex_);
  PrefixWriter writer_ ABSL_GUARDED_BY(writer_mutex_);
  WriteCounts at_last_flush_ ABSL_GUARDED_BY(writer_mutex_);

  mutable absl::Mutex counts_mutex_;
  WriteCounts counts_ ABSL_GUARDED_BY(counts_mutex_);      // As of the last batch.
  uint64_t counted_up_to_ ABSL_GUARDED_BY(counts_mutex_);  // A position in the feed.

  absl::Notification stopping_;
  std::jthread write_thread_;
};

}  // namespace kvdepot::depot
