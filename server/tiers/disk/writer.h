#pragma once

#include <absl/container/flat_hash_set.h>

#include "server/tiers/deadline_executor.h"
#include "server/tiers/disk/index_file.h"
#include "server/tiers/disk/lane.h"
#include "server/tiers/disk/write_budget.h"
#include "server/tiers/meter.h"

namespace kvdepot::tiers::disk {

// Appends records to the ring, a round of them at a time, in an order that is safe to kill at any
// point: it takes what will be overwritten out of the index, writes the bytes, and only then lists
// them. Not thread-safe.
class Writer {
 public:
  struct Parts {
    const Folder& folder;
    Catalog& catalog;
    DeadlineExecutor& executor;
    Meter& meter;
  };

  Writer(Parts parts, std::unique_ptr<IoQueue> queue, uint64_t bytes_per_day)
      : parts_(parts), lane_(std::move(queue)), budget_(bytes_per_day) {}

  // Adds to the tally all but the failed.
  absl::Status Write(std::span<const Record> records, WriteMode mode, absl::Time deadline,
                     Tally& tally);

 private:
  struct Round {
    std::vector<const Record*> records;
    std::vector<Listing> listings;
    absl::flat_hash_set<Key> ids;
    uint64_t bytes = 0;
  };

  // Takes the next round from the front of `records`.
  Round Choose(std::span<const Record>& records, WriteMode mode, Tally& tally);
  absl::Status Append(Round& round, absl::Time deadline);
  absl::Status Apply(std::vector<IndexChange> changes, absl::Time deadline);

  const Parts parts_;
  Lane lane_;
  WriteBudget budget_;
  RecordChecksum checksum_;
};

}  // namespace kvdepot::tiers::disk
