#pragma once

#include "server/tiers/helper/packs.h"

namespace kvdepot::tiers::helper {

// Finds, reads and writes the records in a helper's store, as Tier does. Thread-safe.
class Records {
 public:
  // Both must outlive it.
  Records(Store& store, Meter& meter) : store_(store), meter_(meter) {}

  std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) {
    std::vector<bool> found(records.size());
    FindWhole(records, found, deadline).IgnoreError();
    return found;
  }
  std::vector<bool> Read(std::span<const Record> records, absl::Time deadline);
  std::vector<Outcome> Write(std::span<const Record> records, absl::Time deadline);

 private:
  // A part of a record, and where its value starts under the part's key.
  struct StoredPart : Part {
    uint64_t value_offset = 0;
    bool is_alone = true;
  };

  // The parts of each record in turn, except of those that are known to be absent.
  absl::Status Locate(std::span<const Record> records, Packs::Memory memory,
                      std::vector<StoredPart>& parts, absl::Time deadline);
  absl::Status FindWhole(std::span<const Record> records, std::vector<bool>& found,
                         absl::Time deadline);
  std::vector<Part> PartsOf(std::span<const Record> records, size_t record) const;
  bool IsPacked(const Record& record) const {
    return store_.wants_packs() && record.bytes <= kPartBytes;
  }
  // Sets the outcome of those that it stores. Returns whether another writer had taken the key of a
  // pack, so that the rest of it must be looked for again.
  bool WriteMissing(std::span<const Record> records, std::span<const size_t> missing,
                    std::span<Outcome> outcomes, absl::Time deadline);

  Store& store_;
  Meter& meter_;
  Packs packs_{store_};
};

}  // namespace kvdepot::tiers::helper
