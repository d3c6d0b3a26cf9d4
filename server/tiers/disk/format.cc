#include "server/tiers/disk/format.h"

#include <algorithm>

#include "common/status.h"
#include "common/text.h"

namespace kvdepot::tiers::disk {

absl::StatusOr<Manifest> Manifest::For(uint64_t bytes) {
  constexpr uint64_t kSmallest = 128 * kKiB;
  if (bytes < kSmallest) {
    return InvalidArgument("a disk tier of {} is too small; give it at least {}",
                           FormatBytes(bytes), FormatBytes(kSmallest));
  }
  Manifest manifest{.data_files = 4,
                    .bytes = bytes,
                    .index_slots = std::clamp<uint64_t>(bytes / (16 * kKiB), 128, 16 * kMiB)};
  // The tokens exist twice while they are replaced. The rest is for the manifest, and for what the
  // file system needs to describe the files.
  const uint64_t overhead = WholeBlocks(manifest.index_bytes()) +
                            2 * WholeBlocks(manifest.most_tokens() * sizeof(TokenEntry) + 8) +
                            8 * kBlockBytes + bytes / 65536;
  manifest.data_file_bytes = (bytes - overhead) / manifest.data_files / kBlockBytes * kBlockBytes;
  manifest.seal = SealOf(manifest);
  return manifest;
}

IndexEntry IndexEntry::Of(const Record& record, uint64_t position, uint64_t checksum) {
  static_assert(limits::kObjectBytes <= UINT32_MAX);
  IndexEntry entry{RecordHeader::Of(record), position, checksum, record.placement.prompt,
                   record.placement.chunk};
  entry.packed_header.object_bytes |= uint64_t{record.provenance.stored_at} << 32;
  entry.packed_header.stored_bytes |= uint64_t{record.provenance.salt} << 32;
  return entry;
}

RecordHeader IndexEntry::header() const {
  RecordHeader header = packed_header;
  header.object_bytes &= UINT32_MAX;
  header.stored_bytes &= UINT32_MAX;
  return header;
}

Provenance IndexEntry::provenance() const {
  return {static_cast<uint32_t>(packed_header.object_bytes >> 32),
          static_cast<uint32_t>(packed_header.stored_bytes >> 32)};
}

uint64_t Manifest::index_bytes() const { return index_slots * sizeof(IndexEntry); }

uint64_t Manifest::most_tokens() const { return std::min<uint64_t>(index_slots, kMostTokens); }

}  // namespace kvdepot::tiers::disk
