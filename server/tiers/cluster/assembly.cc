#include "server/tiers/cluster/assembly.h"

#include <absl/time/clock.h>

#include <cstring>

namespace kvdepot::tiers::cluster {
namespace {

// Returns the part's end.
uint64_t AddPart(const Record& record, uint64_t offset, RecordChecksum& checksum) {
  const uint64_t bytes = std::min(kPartBytes, record.bytes - offset);
  record.memory->ForEachExtent(offset, bytes, [&](memory::Extent extent) { checksum.Add(extent); });
  return offset + bytes;
}

}  // namespace

std::optional<uint64_t> ChecksumOf(const Record& record, absl::Time deadline) {
  RecordChecksum checksum;
  checksum.Start(record);
  for (uint64_t offset = 0; offset < record.bytes; offset = AddPart(record, offset, checksum)) {
    if (absl::Now() >= deadline) return std::nullopt;
  }
  return checksum.Finish();
}

void Assembly::Add(const Part& part, std::string_view value) {
  if (state_ != State::kIncomplete) return;
  PartHeader header;
  const bool has_its_size = value.size() == sizeof header + part.bytes;
  if (has_its_size) std::memcpy(&header, value.data(), sizeof header);
  if (!has_its_size || header.record != RecordHeader::Of(record_) || header.offset != part.offset ||
      (checksum_ && header.checksum != stated_checksum_)) {
    state_ = State::kDamaged;
    return;
  }
  if (!checksum_) checksum_.emplace().Start(record_);
  stated_checksum_ = header.checksum;

  CopyToRecord(record_, part.offset, std::as_bytes(std::span(value)).subspan(sizeof header));
  unchecked_offsets_.insert(part.offset);
  while (unchecked_offsets_.erase(checked_bytes_) > 0) {
    checked_bytes_ = AddPart(record_, checked_bytes_, *checksum_);
  }
  if (checked_bytes_ < record_.bytes) return;
  state_ = checksum_->Finish() == stated_checksum_ ? State::kWhole : State::kDamaged;
  checksum_.reset();
}

}  // namespace kvdepot::tiers::cluster
