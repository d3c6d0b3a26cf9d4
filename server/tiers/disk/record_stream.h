#pragma once

#include <optional>

#include "server/tiers/cipher.h"
#include "server/tiers/record_format.h"

namespace kvdepot::tiers::disk {

// Turns a record into its bytes on disk, or those back into the record, a piece at a time and in
// order. A plain record has a checksum in the index; an encrypted one is one Message.
class RecordStream {
 public:
  // The record must outlive its pieces. If it is encrypted, its tag covers the provenance.
  void Start(const Record& record, const Provenance& provenance);

  void Write(uint64_t offset, std::span<std::byte> piece);
  // After the last piece: what the index must state.
  uint64_t checksum() const { return record_->cipher != nullptr ? 0 : checksum_.Finish(); }

  void Read(uint64_t offset, std::span<const std::byte> piece);
  // After the last piece: whether the record's memory holds what was written.
  bool IsIntact(uint64_t stated_checksum);

 private:
  // Which bytes of a piece are of the seed, the ciphertext and the tag.
  template <typename Byte>
  std::array<std::span<Byte>, 3> Split(uint64_t offset, std::span<Byte> piece) const;
  void StartMessage(Message::Direction direction, const Key& seed);

  const Record* record_ = nullptr;
  Provenance provenance_;
  RecordChecksum checksum_;
  std::optional<Message> message_;
  uint64_t converted_bytes_ = 0;
  Key tag_{};
  size_t tag_bytes_ = 0;  // So far. A tag may span two pieces, unlike a seed.
};

}  // namespace kvdepot::tiers::disk
