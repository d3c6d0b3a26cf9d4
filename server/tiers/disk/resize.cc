#include "server/tiers/disk/resize.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <cstring>
#include <set>

#include "common/status.h"
#include "common/text.h"
#include "server/tiers/disk/files.h"
#include "server/tiers/disk/index_file.h"

namespace kvdepot::tiers::disk {
namespace {

uint64_t LengthOf(const IndexEntry& entry) { return WholeBlocks(BytesOnDisk(entry.header())); }

// Calls `move` with the file, the offset and the bytes of each part of a range of a ring.
template <typename Bytes, typename Move>
absl::Status ForEachPart(const Manifest& ring, uint64_t position, Bytes bytes, Move move) {
  while (!bytes.empty()) {
    const uint64_t at = position % ring.ring_bytes();
    const uint64_t offset = at % ring.data_file_bytes;
    const size_t length = std::min<uint64_t>(bytes.size(), ring.data_file_bytes - offset);
    KVD_RETURN_IF_ERROR(move(at / ring.data_file_bytes, offset, bytes.first(length)));
    bytes = bytes.subspan(length);
    position += length;
  }
  return absl::OkStatus();
}

// The live records, those that are most worth keeping first.
absl::StatusOr<std::vector<IndexEntry>> RankRecords(const Folder& folder) {
  KVD_ASSIGN_OR_RETURN(std::optional<Tokens> tokens, Tokens::Read(folder.tokens_path()));
  if (!tokens) return absl::NotFoundError("its purge tokens are lost or damaged");
  KVD_ASSIGN_OR_RETURN(std::deque<Listing> listings, ReadIndex(folder));
  const Catalog catalog(folder.manifest(), *std::move(tokens), std::move(listings));

  std::vector<IndexEntry> entries;
  absl::flat_hash_map<uint32_t, uint64_t> newest;  // By prompt.
  KVD_RETURN_IF_ERROR(ForEachEntry(folder, [&](const IndexEntry& entry, uint32_t slot) {
    const std::optional<Listing> live = catalog.Find(entry.header().Id());
    if (!live || live->slot != slot) return;
    entries.push_back(entry);
    newest[entry.prompt] = std::max(newest[entry.prompt], entry.position);
  }));
  std::ranges::sort(entries, {}, [&](const IndexEntry& entry) {
    return std::tuple(~newest.at(entry.prompt), entry.chunk, ~entry.position);
  });
  return entries;
}

// Gives each record an offset in the new ring as its position. One that lies in the part of a file
// that stays keeps its place, and the others go to the gaps. Leaves out those that find none.
std::vector<ResizeEntry> LayOut(std::span<const IndexEntry> records, const Manifest& from,
                                const Manifest& to) {
  const uint64_t common_bytes = std::min(from.data_file_bytes, to.data_file_bytes);
  std::vector<ResizeEntry> placed;
  std::vector<ResizeEntry> moving;
  for (const IndexEntry& record : records) {
    const uint64_t at = record.position % from.ring_bytes();
    const uint64_t offset = at % from.data_file_bytes;
    const uint64_t end = offset + LengthOf(record);
    if (end <= common_bytes) {
      placed.push_back({record, ResizeEntry::kInPlace});
      placed.back().entry.position = at / from.data_file_bytes * to.data_file_bytes + offset;
    } else {
      // Only the part that will be cut off is safe from the moves. At most two records of each file
      // straddle its bounds.
      const bool is_safe = offset >= common_bytes && end <= from.data_file_bytes;
      moving.push_back({record, is_safe ? at : ResizeEntry::kCarried});
    }
  }

  std::ranges::sort(placed, {}, [](const ResizeEntry& one) { return one.entry.position; });
  std::set<std::pair<uint64_t, uint64_t>> gaps;  // The length and start of each.
  if (placed.empty()) gaps.emplace(to.ring_bytes(), 0);
  for (size_t i = 0; i < placed.size(); ++i) {
    const uint64_t start = placed[i].entry.position + LengthOf(placed[i].entry);
    const uint64_t end = i + 1 < placed.size() ? placed[i + 1].entry.position
                                               : placed[0].entry.position + to.ring_bytes();
    if (end > start) gaps.emplace(end - start, start);
  }
  std::ranges::stable_sort(moving, std::greater(),
                           [](const ResizeEntry& one) { return LengthOf(one.entry); });
  for (ResizeEntry& one : moving) {
    const uint64_t bytes = LengthOf(one.entry);
    const auto gap = gaps.lower_bound({bytes, 0});
    if (gap == gaps.end()) continue;
    const auto [length, start] = gaps.extract(gap).value();
    gaps.emplace(length - bytes, start + bytes);
    one.entry.position = start % to.ring_bytes();
    placed.push_back(one);
  }
  return placed;
}

// The entries of the new index, for as many of the first records as fit.
std::vector<ResizeEntry> NewIndex(std::span<const IndexEntry> records, const Manifest& from,
                                  const Manifest& to) {
  uint64_t old_end = 0;
  for (const IndexEntry& record : records) {
    old_end = std::max(old_end, record.position + LengthOf(record));
  }
  size_t count = 0;
  for (uint64_t bytes = 0; count < std::min<uint64_t>(records.size(), to.index_slots); ++count) {
    bytes += LengthOf(records[count]);
    if (bytes > to.ring_bytes()) break;
  }
  // A record without a gap may be a prompt's head, so the last in rank make way for it.
  std::vector<ResizeEntry> index;
  while ((index = LayOut(records.first(count), from, to)).size() < count) count = index.size();

  // Writing goes on where it had stopped.
  old_end %= from.ring_bytes();
  const uint64_t end = old_end / from.data_file_bytes * to.data_file_bytes +
                       std::min(old_end % from.data_file_bytes, to.data_file_bytes);
  for (ResizeEntry& one : index) {
    if (one.entry.position < end) one.entry.position += to.ring_bytes();
    one.entry.seal = SealOf(one.entry);
  }
  std::ranges::sort(index, {}, [](const ResizeEntry& one) { return one.entry.position; });
  return index;
}

struct Journal {
  // Unset if it is damaged.
  static std::optional<Journal> Decode(std::span<const std::byte> bytes) {
    Journal journal;
    uint64_t seal = 0;
    if (bytes.size() < sizeof journal.header + sizeof seal) return std::nullopt;
    std::memcpy(&seal, bytes.last(sizeof seal).data(), sizeof seal);
    bytes = bytes.first(bytes.size() - sizeof seal);
    std::memcpy(&journal.header, bytes.data(), sizeof journal.header);
    const ResizeHeader& header = journal.header;
    if (seal != ChecksumOf(bytes) || !IsUsable(header.manifest) ||
        header.old_data_file_bytes == 0 || header.entries > header.manifest.index_slots ||
        header.entries > (bytes.size() - sizeof header) / sizeof(ResizeEntry)) {
      return std::nullopt;
    }
    journal.entries.resize(header.entries);
    const std::span entries = std::as_writable_bytes(std::span(journal.entries));
    std::ranges::copy(bytes.subspan(sizeof header, entries.size()), entries.begin());
    for (const auto& [entry, source] : journal.entries) {
      if (source == ResizeEntry::kInPlace || source == ResizeEntry::kCarried) continue;
      const uint64_t left = header.old_data_file_bytes - source % header.old_data_file_bytes;
      if (LengthOf(entry) > left) return std::nullopt;
    }
    journal.carried = bytes.subspan(sizeof header + entries.size());
    return journal;
  }

  ResizeHeader header;
  std::vector<ResizeEntry> entries;
  std::span<const std::byte> carried;
};

absl::Status MoveRecords(const Journal& journal, std::span<const UniqueFd> data) {
  const uint64_t old_file_bytes = journal.header.old_data_file_bytes;
  const auto write = [&](size_t file, uint64_t offset, std::span<const std::byte> part) {
    return WriteAt(data[file], offset, part);
  };
  std::span<const std::byte> carried = journal.carried;
  std::vector<std::byte> buffer;
  for (const auto& [entry, source] : journal.entries) {
    std::span<const std::byte> bytes;
    if (source == ResizeEntry::kCarried) {
      bytes = carried.first(std::min<uint64_t>(carried.size(), LengthOf(entry)));
      carried = carried.subspan(bytes.size());
    } else if (const uint64_t file = source / old_file_bytes;
               file < data.size() && IsIntact(data[file], old_file_bytes)) {
      // Otherwise it stays in place, or an earlier try has moved it and then cut the file.
      buffer.resize(LengthOf(entry));
      KVD_RETURN_IF_ERROR(ReadAt(data[file], source % old_file_bytes, buffer));
      bytes = buffer;
    }
    KVD_RETURN_IF_ERROR(ForEachPart(journal.header.manifest, entry.position, bytes, write));
  }
  for (const UniqueFd& file : data) {
    if (fdatasync(file.get()) != 0) return SystemError("cannot sync");
  }
  return absl::OkStatus();
}

absl::Status CarryOut(const std::filesystem::path& folder, const Journal& journal) {
  const Manifest& manifest = journal.header.manifest;
  std::vector<UniqueFd> data(manifest.data_files);
  for (size_t i = 0; i < data.size(); ++i) {
    KVD_ASSIGN_OR_RETURN(data[i], OpenFile(DataPath(folder, i), O_RDWR));
  }
  KVD_RETURN_IF_ERROR(MoveRecords(journal, data));
  for (const UniqueFd& file : data) {
    if (ftruncate(file.get(), manifest.data_file_bytes) != 0 || fsync(file.get()) != 0) {
      return SystemError("cannot change the size of a data file");
    }
  }

  std::vector<IndexEntry> entries(journal.entries.size());
  std::ranges::transform(journal.entries, entries.begin(), &ResizeEntry::entry);
  KVD_RETURN_IF_ERROR(RemoveFile(IndexPath(folder)));
  KVD_ASSIGN_OR_RETURN(const UniqueFd index, MakeFile(IndexPath(folder), manifest.index_bytes()));
  KVD_RETURN_IF_ERROR(WriteAt(index, 0, std::as_bytes(std::span(entries))));
  if (fsync(index.get()) != 0) return SystemError("cannot sync the index");
  return ReplaceFile(ManifestPath(folder), StoredForm(manifest));
}

}  // namespace

absl::Status PlanResize(const Folder& folder, const Manifest& to) {
  const Manifest& from = folder.manifest();
  KVD_ASSIGN_OR_RETURN(const std::vector<IndexEntry> records, RankRecords(folder));
  const std::vector<ResizeEntry> index = NewIndex(records, from, to);
  spdlog::info("resizing the disk tier in {} from {} to {}, which keeps {} of {} objects",
               folder.name(), FormatBytes(from.bytes), FormatBytes(to.bytes), index.size(),
               records.size());

  std::vector<std::byte> journal;
  const auto append = [&journal](std::span<const std::byte> bytes) {
    journal.insert(journal.end(), bytes.begin(), bytes.end());
  };
  append(StoredForm(ResizeHeader{to, from.data_file_bytes, index.size()}));
  append(std::as_bytes(std::span(index)));
  const auto read = [&](size_t file, uint64_t offset, std::span<std::byte> part) {
    return ReadAt(folder.data(file), offset, part);
  };
  for (const ResizeEntry& one : index) {
    if (one.source != ResizeEntry::kCarried) continue;
    const IndexEntry& old = *std::ranges::find(records, one.entry.header(), &IndexEntry::header);
    std::vector<std::byte> bytes(LengthOf(old));
    KVD_RETURN_IF_ERROR(ForEachPart(from, old.position, std::span(bytes), read));
    append(bytes);
  }
  append(StoredForm(ChecksumOf(journal)));

  // Once the journal exists there is no way back, so the space must be there.
  absl::Status status;
  for (size_t i = 0; i < to.data_files; ++i) {
    if (status.ok()) status = Reserve(folder.data(i), to.data_file_bytes);
  }
  if (status.ok()) status = ReplaceFile(JournalPath(folder.path()), journal);
  if (status.ok()) return status;
  for (size_t i = 0; i < to.data_files; ++i) {
    std::ignore = ftruncate(folder.data(i).get(), from.data_file_bytes);
  }
  return Within(fmt::format("cannot resize {} (free {} for its journal, or restore its old size)",
                            folder.name(), FormatBytes(journal.size())),
                status);
}

absl::Status FinishResize(const std::filesystem::path& folder) {
  const std::filesystem::path path = JournalPath(folder);
  KVD_RETURN_IF_ERROR(RemoveFile(path.string() + ".new"));
  const absl::StatusOr<UniqueFd> file = OpenFile(path, O_RDONLY);
  if (!file.ok()) return absl::IsNotFound(file.status()) ? absl::OkStatus() : file.status();
  std::vector<std::byte> bytes(std::max<off_t>(lseek(file->get(), 0, SEEK_END), 0));
  KVD_RETURN_IF_ERROR(Within(Quote(path.string()), ReadAt(*file, 0, bytes)));

  const std::optional<Journal> journal = Journal::Decode(bytes);
  absl::Status status =
      Within("cannot finish the resize of " + Quote(folder.string()),
             journal ? CarryOut(folder, *journal) : absl::NotFoundError("its journal is damaged"));
  if (!status.ok() && !absl::IsNotFound(status)) return status;
  // Whatever is then missing or misplaced is found by the usual checks.
  if (!status.ok()) spdlog::warn("{}", MessageOf(status));
  return RemoveFile(path);
}

}  // namespace kvdepot::tiers::disk
