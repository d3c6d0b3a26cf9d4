#include "server/tiers/disk/index_file.h"

#include "common/status.h"
#include "server/tiers/disk/files.h"

namespace kvdepot::tiers::disk {
namespace {

// New records follow the last one, so an impossible entry would make every later write fail.
bool LiesInRing(const IndexEntry& entry, const Manifest& manifest) {
  return entry.position % kBlockBytes == 0 && entry.position <= INT64_MAX &&
         entry.header.stored_bytes <= manifest.ring_bytes();
}

}  // namespace

absl::StatusOr<std::deque<Listing>> ReadIndex(const Folder& folder) {
  const Manifest& manifest = folder.manifest();
  std::deque<Listing> listings;
  std::vector<IndexEntry> entries(kMiB / sizeof(IndexEntry));
  for (uint32_t slot = 0; slot < manifest.index_slots;) {
    const ssize_t bytes = pread(folder.index().get(), entries.data(),
                                entries.size() * sizeof(IndexEntry), slot * sizeof(IndexEntry));
    if (bytes < static_cast<ssize_t>(sizeof(IndexEntry))) {
      return SystemError(fmt::format(
          "cannot read the index in {} (check the disk, or empty the folder)", folder.name()));
    }
    for (const IndexEntry& entry : std::span(entries).first(bytes / sizeof(IndexEntry))) {
      const RecordHeader& header = entry.header;
      if (header.IsKnown() && entry.seal == SealOf(entry) && LiesInRing(entry, manifest)) {
        listings.push_back({header.Id(), header.scope, header.generation, header.stored_bytes,
                            entry.position, entry.checksum, slot});
      }
      ++slot;
    }
  }
  return listings;
}

IndexChange Listed(const Record& record, const Listing& listing) {
  IndexEntry entry{RecordHeader::Of(record), listing.position, listing.checksum};
  entry.seal = SealOf(entry);
  return {listing.slot, std::bit_cast<decltype(IndexChange::bytes)>(entry)};
}

absl::Status ChangeIndex(const Folder& folder, std::span<const IndexChange> changes) {
  std::vector<std::byte> run;  // Of neighbouring slots, for one write.
  for (size_t i = 0; i < changes.size(); ++i) {
    run.insert(run.end(), changes[i].bytes.begin(), changes[i].bytes.end());
    const uint64_t end = changes[i].slot + 1;
    if (i + 1 < changes.size() && changes[i + 1].slot == end) continue;
    KVD_RETURN_IF_ERROR(WriteAt(folder.index(), end * sizeof(IndexEntry) - run.size(), run));
    run.clear();
  }
  return absl::OkStatus();
}

}  // namespace kvdepot::tiers::disk
