#include "server/tiers/disk/index_file.h"

#include "common/status.h"
#include "server/tiers/disk/files.h"

namespace kvdepot::tiers::disk {
namespace {

// New records follow the last one, so an impossible entry would make every later write fail.
bool LiesInRing(const IndexEntry& entry, const Manifest& manifest) {
  const uint64_t bytes = BytesOnDisk(entry.header());
  return entry.position % kBlockBytes == 0 && entry.position <= INT64_MAX && bytes > 0 &&
         bytes <= manifest.ring_bytes();
}

IndexChange Sealed(IndexEntry entry, uint32_t slot) {
  entry.seal = SealOf(entry);
  return {slot, std::bit_cast<decltype(IndexChange::bytes)>(entry)};
}

}  // namespace

absl::Status ForEachEntry(const Folder& folder,
                          absl::FunctionRef<void(const IndexEntry&, uint32_t slot)> take) {
  const Manifest& manifest = folder.manifest();
  std::vector<IndexEntry> entries(kMiB / sizeof(IndexEntry));
  for (uint32_t slot = 0; slot < manifest.index_slots;) {
    const ssize_t bytes = pread(folder.index().get(), entries.data(),
                                entries.size() * sizeof(IndexEntry), slot * sizeof(IndexEntry));
    if (bytes < static_cast<ssize_t>(sizeof(IndexEntry))) {
      return SystemError(fmt::format(
          "cannot read the index in {} (check the disk, or empty the folder)", folder.name()));
    }
    for (const IndexEntry& entry : std::span(entries).first(bytes / sizeof(IndexEntry))) {
      if (entry.header().IsKnown() && entry.seal == SealOf(entry) && LiesInRing(entry, manifest)) {
        take(entry, slot);
      }
      ++slot;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::deque<Listing>> ReadIndex(const Folder& folder) {
  std::deque<Listing> listings;
  KVD_RETURN_IF_ERROR(ForEachEntry(folder, [&](const IndexEntry& entry, uint32_t slot) {
    const RecordHeader header = entry.header();
    listings.push_back({header.Id(), header.scope, header.generation, BytesOnDisk(header),
                        entry.provenance(), entry.position, entry.checksum, slot});
  }));
  return listings;
}

IndexChange Listed(const Record& record, const Listing& listing) {
  return Sealed(IndexEntry::Of(record, listing.position, listing.checksum), listing.slot);
}

absl::Status ClearInIndex(const Folder& folder, const Clearance& clearance) {
  std::vector<IndexChange> changes;
  changes.reserve(clearance.emptied.size() + clearance.kept.size());
  for (const uint32_t slot : clearance.emptied) changes.push_back({slot});
  for (const auto& [slot, position] : clearance.kept) {
    IndexEntry entry;
    KVD_RETURN_IF_ERROR(
        ReadAt(folder.index(), slot * sizeof entry, std::as_writable_bytes(std::span(&entry, 1))));
    if (entry.seal != SealOf(entry)) continue;
    entry.position = position;
    changes.push_back(Sealed(entry, slot));
  }
  return ChangeIndex(folder, changes);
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
