#include "server/tiers/parts.h"

#include <absl/time/clock.h>

#include <cstring>

#include "common/hash.h"
#include "common/limits.h"
#include "server/tiers/cipher.h"

namespace kvdepot::tiers {
namespace {

// Small enough to stay in the CPU's cache between a copy and the pass that follows it.
constexpr uint64_t kStepBytes = 64 * kKiB;

template <typename Visitor>
void ForEachStep(const Record& record, uint64_t offset, uint64_t bytes, Visitor visit) {
  record.memory->ForEachExtent(offset, bytes, [&](memory::Extent extent) {
    for (size_t at = 0; at < extent.size(); at += kStepBytes) {
      visit(extent.subspan(at, std::min(kStepBytes, extent.size() - at)));
    }
  });
}

// Both move past the bytes that they have copied.
void CopyFront(std::span<const std::byte>& source, std::span<std::byte> target) {
  std::memcpy(target.data(), source.data(), target.size());
  source = source.subspan(target.size());
}
void FillFront(std::span<std::byte>& target, std::span<const std::byte> source) {
  std::memcpy(target.data(), source.data(), source.size());
  target = target.subspan(source.size());
}

template <typename T>
T TakeFront(std::span<const std::byte>& source) {
  T value;
  CopyFront(source, std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

}  // namespace

std::optional<uint64_t> ChecksumOf(const Record& record, absl::Time deadline) {
  RecordChecksum checksum;
  checksum.Start(record);
  for (uint64_t offset = 0; offset < record.bytes; offset += kMiB) {
    if (absl::Now() >= deadline) return std::nullopt;
    record.memory->ForEachExtent(offset, std::min(kMiB, record.bytes - offset),
                                 [&](memory::Extent extent) { checksum.Add(extent); });
  }
  if (record.cipher == nullptr) return checksum.Finish();
  using Halves = std::array<uint64_t, 2>;
  const Key disguised = record.cipher->Disguise(std::bit_cast<Key>(Halves{checksum.Finish()}));
  return std::bit_cast<Halves>(disguised).front();
}

uint64_t ValueBytes(const Record& record, uint64_t part_bytes) {
  return sizeof(PartHeader) + part_bytes + (record.cipher != nullptr ? Message::kOverhead : 0);
}

void WriteValue(const Record& record, uint64_t offset, uint64_t checksum,
                std::span<std::byte> value) {
  const uint64_t part_bytes = value.size() - ValueBytes(record, 0);
  const PartHeader header{RecordHeader::Of(record), offset, checksum, record.provenance};
  FillFront(value, StoredForm(header));
  if (record.cipher == nullptr) return CopyFromRecord(record, offset, value);

  const Key seed = RandomKey();
  FillFront(value, StoredForm(seed));
  Message message(Message::Direction::kEncrypt, *record.cipher, seed, StoredForm(header));
  // Not straight into `value`, where another process could change what the tag is made from.
  thread_local std::vector<std::byte> ciphertext(kStepBytes);
  ForEachStep(record, offset, part_bytes, [&](memory::Extent step) {
    message.Convert(step, ciphertext.data());
    FillFront(value, std::span(ciphertext).first(step.size()));
  });
  FillFront(value, StoredForm(message.Tag()));
}

void Assembly::Add(const Part& part, std::span<const std::byte> value) {
  if (state_ != State::kIncomplete) return;
  state_ = State::kDamaged;
  if (value.size() != ValueBytes(record_, part.bytes)) return;
  const auto header = TakeFront<PartHeader>(value);
  if (header.record != RecordHeader::Of(record_) || header.offset != part.offset ||
      header.checksum != stated_checksum_.value_or(header.checksum)) {
    return;
  }
  stated_checksum_ = header.checksum;
  stored_at_ = std::min(stored_at_, header.provenance.stored_at);
  if (record_.found != nullptr) *record_.found = {stored_at_, header.provenance.salt};
  state_ = stored_at_ < record_.oldest ? State::kTooOld : State::kIncomplete;
  if (state_ == State::kTooOld) return;
  record_.cipher != nullptr ? AddEncrypted(part, header, value) : AddPlain(part, value);
}

void Assembly::AddPlain(const Part& part, std::span<const std::byte> bytes) {
  if (!checksum_) checksum_.emplace().Start(record_);
  RecordChecksum& checksum = *checksum_;
  if (part.offset != checked_bytes_) {
    CopyToRecord(record_, part.offset, bytes);
    unchecked_[part.offset] = part.bytes;
    return;
  }
  ForEachStep(record_, part.offset, part.bytes, [&](memory::Extent step) {
    CopyFront(bytes, step);
    checksum.Add(step);
  });
  checked_bytes_ += part.bytes;
  while (const auto next = unchecked_.extract(checked_bytes_)) {
    ForEachStep(record_, next.key(), next.mapped(),
                [&](memory::Extent step) { checksum.Add(step); });
    checked_bytes_ += next.mapped();
  }
  if (checked_bytes_ < record_.bytes) return;
  state_ = checksum.Finish() == stated_checksum_ ? State::kWhole : State::kDamaged;
  checksum_.reset();
}

void Assembly::AddEncrypted(const Part& part, const PartHeader& header,
                            std::span<const std::byte> message) {
  Message decryption(Message::Direction::kDecrypt, *record_.cipher, TakeFront<Key>(message),
                     StoredForm(header));
  ForEachStep(record_, part.offset, part.bytes, [&](memory::Extent step) {
    CopyFront(message, step);
    decryption.Convert(step, step.data());
  });
  checked_bytes_ += part.bytes;
  if (!decryption.HasTag(TakeFront<Key>(message))) {
    state_ = State::kDamaged;
  } else if (checked_bytes_ == record_.bytes) {
    state_ = State::kWhole;
  }
}

std::vector<bool> CountReads(std::span<const Record> records, std::span<const Assembly> assemblies,
                             Meter& meter) {
  std::vector<bool> found(records.size());
  for (size_t i = 0; i < records.size(); ++i) {
    found[i] = assemblies[i].state() == Assembly::State::kWhole;
    if (found[i]) meter.CountRead(records[i].bytes);
    if (assemblies[i].state() != Assembly::State::kDamaged) continue;
    meter.CountFailure(
        absl::DataLossError("a record is damaged or forged; if that recurs, check that nothing "
                            "else uses the key prefix"));
  }
  return found;
}

}  // namespace kvdepot::tiers
