#pragma once

#include <absl/container/flat_hash_set.h>

#include "server/tiers/deadline_executor.h"
#include "server/tiers/disk/index_file.h"
#include "server/tiers/disk/lane.h"
#include "server/tiers/disk/record_stream.h"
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

  // Sets the outcome of all records but the failed.
  absl::Status Write(std::span<const Record> records, WriteMode mode, absl::Time deadline,
                     std::span<Outcome> outcomes);
  // Overwrites a part of the ring that holds no record with zeros, unless that is all it has.
  absl::Status Zero(const Listing& gap, absl::Time deadline);

 private:
  struct Round {
    std::vector<size_t> records;  // Their places in the call.
    std::vector<Listing> listings;
    Clearance clearance;
  };
  // How far a call has come.
  struct Cursor {
    size_t next = 0;
    bool paid = false;  // The budget has been charged for the next record.
  };

  Round Choose(std::span<const Record> records, WriteMode mode, Cursor& cursor,
               std::span<Outcome> outcomes);
  absl::Status Append(std::span<const Record> records, Round& round, absl::Time deadline);

  const Parts parts_;
  Lane lane_;
  WriteBudget budget_;
  RecordStream stream_;
};

}  // namespace kvdepot::tiers::disk
