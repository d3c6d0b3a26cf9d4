#include "server/tiers/disk/record_stream.h"

#include <algorithm>
#include <cstring>

#include "common/hash.h"

namespace kvdepot::tiers::disk {

void RecordStream::Start(const Record& record, const Provenance& provenance) {
  record_ = &record;
  provenance_ = provenance;
  converted_bytes_ = tag_bytes_ = 0;
  message_.reset();
  if (record.cipher == nullptr) checksum_.Start(record);
}

template <typename Byte>
std::array<std::span<Byte>, 3> RecordStream::Split(uint64_t offset, std::span<Byte> piece) const {
  const size_t seed = offset == 0 ? sizeof(Key) : 0;
  const size_t text = std::min(piece.size() - seed, record_->bytes - converted_bytes_);
  return {piece.first(seed), piece.subspan(seed, text), piece.subspan(seed + text)};
}

void RecordStream::StartMessage(Message::Direction direction, const Key& seed) {
  struct Context {
    RecordHeader header;
    Provenance provenance;
  };
  message_.emplace(direction, *record_->cipher, seed,
                   StoredForm(Context{RecordHeader::Of(*record_), provenance_}));
}

void RecordStream::Write(uint64_t offset, std::span<std::byte> piece) {
  if (record_->cipher == nullptr) {
    CopyFromRecord(*record_, offset, piece);
    return checksum_.Add(piece);
  }
  const auto [seed, text, tag] = Split(offset, piece);
  if (!seed.empty()) {
    const Key random = RandomKey();
    std::ranges::copy(StoredForm(random), seed.begin());
    StartMessage(Message::Direction::kEncrypt, random);
  }
  std::byte* target = text.data();
  record_->memory->ForEachExtent(converted_bytes_, text.size(), [&](memory::Extent extent) {
    message_->Convert(extent, std::exchange(target, target + extent.size()));
  });
  converted_bytes_ += text.size();
  if (tag.empty()) return;
  if (tag_bytes_ == 0) tag_ = message_->Tag();
  std::memcpy(tag.data(), &tag_[tag_bytes_], tag.size());
  tag_bytes_ += tag.size();
}

void RecordStream::Read(uint64_t offset, std::span<const std::byte> piece) {
  if (record_->cipher == nullptr) {
    checksum_.Add(piece);
    return CopyToRecord(*record_, offset, piece);
  }
  const auto [seed, text, tag] = Split(offset, piece);
  if (!seed.empty()) {
    Key stated;
    std::memcpy(stated.data(), seed.data(), sizeof stated);
    StartMessage(Message::Direction::kDecrypt, stated);
  }
  if (!message_) return;  // The first piece could not be read.
  const std::byte* source = text.data();
  record_->memory->ForEachExtent(converted_bytes_, text.size(), [&](memory::Extent extent) {
    message_->Convert({std::exchange(source, source + extent.size()), extent.size()},
                      extent.data());
  });
  converted_bytes_ += text.size();
  if (tag.empty()) return;
  std::memcpy(&tag_[tag_bytes_], tag.data(), tag.size());
  tag_bytes_ += tag.size();
}

bool RecordStream::IsIntact(uint64_t stated_checksum) {
  if (record_->cipher == nullptr) return checksum_.Finish() == stated_checksum;
  return message_ && tag_bytes_ == sizeof tag_ && message_->HasTag(tag_);
}

}  // namespace kvdepot::tiers::disk
