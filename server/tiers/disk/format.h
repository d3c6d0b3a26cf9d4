// The files of a disk tier. docs/formats.md promises their bytes to users.
//
// The data files together are one ring. A record has a position that only ever grows, and lies at
// that position modulo the ring's size. It exists once the index lists it.

#pragma once

#include "common/limits.h"
#include "server/tiers/cipher.h"
#include "server/tiers/record_format.h"

namespace kvdepot::tiers::disk {

inline constexpr uint64_t kBlockBytes = 4 * kKiB;

constexpr uint64_t WholeBlocks(uint64_t bytes) {
  return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
}

// Without the padding to a whole block.
inline uint64_t BytesOnDisk(const RecordHeader& header) {
  return header.stored_bytes + (header.is_encrypted() ? Message::kOverhead : 0);
}

// A structure ends with a checksum of the rest of it.
template <typename T>
uint64_t SealOf(const T& value) {
  return ChecksumOf(StoredForm(value).first(offsetof(T, seal)));
}

struct Manifest {
  static constexpr uint32_t kVersion = 1;
  static constexpr uint64_t kMostTokens = 65536;

  // Divides `bytes` among the files.
  static absl::StatusOr<Manifest> For(uint64_t bytes);

  uint64_t ring_bytes() const { return data_files * data_file_bytes; }
  uint64_t index_bytes() const;
  uint64_t most_tokens() const;

  std::array<char, 8> magic = {'K', 'V', 'D', 'E', 'P', 'O', 'T', 'D'};
  uint32_t version = kVersion;
  uint32_t data_files = 0;
  uint64_t bytes = 0;  // The setting that the folder was made for.
  uint64_t data_file_bytes = 0;
  uint64_t index_slots = 0;
  std::array<uint64_t, 2> spare{};
  uint64_t seal = 0;
};
static_assert(sizeof(Manifest) == 64);

struct IndexEntry {
  static IndexEntry Of(const Record& record, uint64_t position, uint64_t checksum);

  RecordHeader header() const;
  Provenance provenance() const;

  // No object reaches 4 GiB, so the upper halves of its two sizes carry the provenance.
  RecordHeader packed_header;
  uint64_t position = 0;
  uint64_t checksum = 0;  // Of the header and the record's bytes; 0 if they are encrypted.
  uint32_t prompt = 0;    // These two are of its Placement, for a resize.
  uint32_t chunk = 0;
  uint64_t seal = 0;
};
static_assert(sizeof(IndexEntry) == 128);

// The journal of a resize is this, a ResizeEntry for each record that is kept, the bytes of the
// carried records, and the checksum of all that.
struct ResizeHeader {
  Manifest manifest;  // The new one.
  uint64_t old_data_file_bytes = 0;
  uint64_t entries = 0;
};
static_assert(sizeof(ResizeHeader) == 80);

struct ResizeEntry {
  static constexpr uint64_t kInPlace = UINT64_MAX;
  static constexpr uint64_t kCarried = UINT64_MAX - 1;

  IndexEntry entry;     // For the new index.
  uint64_t source = 0;  // Its offset in the old ring, or one of the above.
};
static_assert(sizeof(ResizeEntry) == 136);

// The file of tokens is a list of these, and then their checksum.
struct TokenEntry {
  Key id{};
  Key token{};
};
static_assert(sizeof(TokenEntry) == 32);

}  // namespace kvdepot::tiers::disk
