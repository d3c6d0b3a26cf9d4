#pragma once

#include <vector>

#include "server/tiers/tier.h"

namespace kvdepot::bench {

// Records of these sizes whose keys count up from `first`, without memory.
std::vector<tiers::Record> NumberedRecords(const tiers::Scope& scope, tiers::Generation generation,
                                           uint64_t first, const std::vector<uint64_t>& sizes);

// The outcomes of a write, counted.
struct Tally {
  static Tally Of(const std::vector<tiers::Outcome>& outcomes);

  size_t written = 0;
  size_t present = 0;
  size_t dropped = 0;  // For any reason but a failure.
  size_t failed = 0;

  bool operator==(const Tally&) const = default;
};

// Records with memory of their own. Their right bytes are noise that follows from their identity.
class RecordSet {
 public:
  // With `extent_bytes`, a multiple of 256, the memory is in scattered extents no longer than that.
  explicit RecordSet(std::vector<tiers::Record> records, uint64_t extent_bytes = 0);
  RecordSet(const RecordSet&) = delete;
  ~RecordSet();

  // Gives all records their right bytes; or with a `variant`, other noise.
  RecordSet& Fill(uint64_t variant = 0);
  bool IsExact(size_t record, uint64_t variant = 0) const;
  // Whether all memory outside the records is still zero.
  bool AreGapsUntouched() const;

  std::span<const tiers::Record> records() const { return records_; }

 private:
  memory::Extent mapping_;
  std::vector<memory::Extent> gaps_;
  memory::Allocator allocator_;
  std::vector<memory::Allocation> allocations_;
  std::vector<tiers::Record> records_;
};

}  // namespace kvdepot::bench
