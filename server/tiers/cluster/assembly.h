#pragma once

#include <optional>
#include <set>
#include <string_view>

#include "server/tiers/cluster/format.h"

namespace kvdepot::tiers::cluster {

// The checksum of a record as it lies in memory. Unset if the deadline passes first.
std::optional<uint64_t> ChecksumOf(const Record& record, absl::Time deadline);

// Puts one record together from its parts, which come in any order, and checks it on the way.
class Assembly {
 public:
  enum class State { kIncomplete, kWhole, kDamaged };

  // The record must outlive it.
  explicit Assembly(const Record& record) : record_(record) {}

  // Takes what a server holds under the part's key.
  void Add(const Part& part, std::string_view value);

  State state() const { return state_; }

 private:
  const Record& record_;
  State state_ = State::kIncomplete;
  std::optional<RecordChecksum> checksum_;  // Of the bytes before `checked_bytes_`.
  uint64_t checked_bytes_ = 0;
  uint64_t stated_checksum_ = 0;
  std::set<uint64_t> unchecked_offsets_;
};

}  // namespace kvdepot::tiers::cluster
