// How a record is kept in a store of keys and values: in parts, each a header and then its bytes,
// since a server stalls on a huge value. docs/formats.md promises their bytes to users.

#pragma once

#include <map>
#include <optional>

#include "server/tiers/meter.h"
#include "server/tiers/record_format.h"

namespace kvdepot::tiers {

struct PartHeader {
  RecordHeader record;
  uint64_t offset = 0;    // Of this part in the record.
  uint64_t checksum = 0;  // Of the record's header and all its bytes, so that parts cannot mix.
  Provenance provenance;
  uint64_t pack_records = 0;  // 0, except in the table of a pack: see helper/packs.h.
};
static_assert(sizeof(PartHeader) == 128);

struct Part {
  size_t record = 0;  // In its batch.
  uint64_t offset = 0;
  uint64_t bytes = 0;
  std::string key;
};

// For PartHeader. Unset if the deadline passes first.
std::optional<uint64_t> ChecksumOf(const Record& record, absl::Time deadline);

// The size of the value that holds so many bytes of a record.
uint64_t ValueBytes(const Record& record, uint64_t part_bytes);
// Fills `value`, whose size decides the part's.
void WriteValue(const Record& record, uint64_t offset, uint64_t checksum,
                std::span<std::byte> value);

// Puts one record together from its parts, which come in any order, and checks it on the way.
class Assembly {
 public:
  enum class State { kIncomplete, kWhole, kDamaged, kTooOld };

  // The record must outlive it.
  explicit Assembly(const Record& record) : record_(record) {}

  // Takes what a store holds under the part's key. It reads each byte once and checks its own copy,
  // so `value` may be in memory that another process changes.
  void Add(const Part& part, std::span<const std::byte> value);

  State state() const { return state_; }
  // Such a record should be deleted, so that it is a plain miss, and can be written again.
  bool is_useless() const { return state_ == State::kDamaged || state_ == State::kTooOld; }

 private:
  // Both take what follows the header.
  void AddPlain(const Part& part, std::span<const std::byte> bytes);
  void AddEncrypted(const Part& part, const PartHeader& header, std::span<const std::byte> message);

  const Record& record_;
  State state_ = State::kIncomplete;
  std::optional<uint64_t> stated_checksum_;
  uint32_t stored_at_ = UINT32_MAX;  // The earliest of its parts.
  uint64_t checked_bytes_ = 0;
  std::optional<RecordChecksum> checksum_;  // Of a plain record's first `checked_bytes_`.
  std::map<uint64_t, uint64_t> unchecked_;  // The sizes of parts, by offset.
};

// Counts what has been read and what is damaged. Returns which records are whole.
std::vector<bool> CountReads(std::span<const Record> records, std::span<const Assembly> assemblies,
                             Meter& meter);

}  // namespace kvdepot::tiers
