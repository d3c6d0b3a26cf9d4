#include "server/tiers/disk/writer.h"

#include <absl/time/clock.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "common/status.h"

namespace kvdepot::tiers::disk {

absl::Status Writer::Write(std::span<const Record> records, WriteMode mode, absl::Time deadline,
                           std::span<Outcome> outcomes) {
  for (Cursor cursor; cursor.next < records.size();) {
    if (absl::Now() >= deadline) return absl::DeadlineExceededError("there was no time to write");
    Round round = Choose(records, mode, cursor, outcomes);
    KVD_RETURN_IF_ERROR(Append(records, round, deadline));
    for (const size_t i : round.records) outcomes[i] = Outcome::kWritten;
  }
  return absl::OkStatus();
}

absl::Status Writer::Zero(const Listing& gap, absl::Time deadline) {
  std::vector<Piece> pieces;
  AppendPieces(parts_.folder, 0, gap, pieces);
  // A large tier may be mostly reserved space that has never been written.
  std::erase_if(pieces, [](const Piece& piece) {
    const off_t data = lseek(piece.file, static_cast<off_t>(piece.file_offset), SEEK_DATA);
    return data < 0 ? errno == ENXIO
                    : std::cmp_greater_equal(data, piece.file_offset + piece.bytes);
  });
  std::vector<Piece> written;
  const auto check = [&](const Piece& piece, absl::StatusOr<std::span<const std::byte>> bytes) {
    static constexpr std::array<std::byte, kBlockBytes> kZeros{};
    size_t zeros = 0;
    while (bytes.ok() && zeros < bytes->size() &&
           std::memcmp(&(*bytes)[zeros], kZeros.data(), kBlockBytes) == 0) {
      zeros += kBlockBytes;
    }
    if (zeros < piece.bytes) written.push_back(piece);
  };
  KVD_RETURN_IF_ERROR(lane_.Read(pieces, check, deadline));
  return lane_.Write(
      written,
      [](const Piece& /*piece*/, std::span<std::byte> buffer) {
        std::ranges::fill(buffer, std::byte{0});
      },
      deadline);
}

Writer::Round Writer::Choose(std::span<const Record> records, WriteMode mode, Cursor& cursor,
                             std::span<Outcome> outcomes) {
  // A short round loses little at a deadline, and the catalog learns of it soon.
  const uint64_t ring_bytes = parts_.folder.manifest().ring_bytes();
  const uint64_t most_weight = std::min(64 * kMiB, ring_bytes / 32);

  Round round;
  absl::flat_hash_set<Key> ids;
  for (uint64_t weight = 0; cursor.next < records.size(); cursor = {cursor.next + 1}) {
    const Record& record = records[cursor.next];
    Outcome& outcome = outcomes[cursor.next];
    const RecordHeader header = RecordHeader::Of(record);
    Listing listing{header.Id(), record.scope, record.generation, BytesOnDisk(header),
                    record.provenance};
    const uint64_t bytes = WholeBlocks(listing.bytes);
    if (weight >= most_weight || ids.contains(listing.id)) break;

    if (parts_.catalog.Renew(listing.id, record.oldest)) {
      outcome = Outcome::kPresent;
    } else if (record.generation != parts_.catalog.GenerationOf(record.scope)) {
      outcome = Outcome::kPurged;
    } else if (mode == WriteMode::kBehind && bytes <= ring_bytes &&
               !std::exchange(cursor.paid, true) &&
               !budget_.Spend(bytes, absl::Now(), record.placement.was_hit)) {
      outcome = Outcome::kOverBudget;
    } else if (const Catalog::Room room = parts_.catalog.Place(listing, round.clearance);
               room == Catalog::Room::kFound) {
      round.records.push_back(cursor.next);
      round.listings.push_back(listing);
      ids.insert(listing.id);
      weight += parts_.catalog.WeightOf(bytes);
    } else if (room == Catalog::Room::kNone && round.records.empty()) {
      outcome = Outcome::kNoRoom;
    } else {
      break;
    }
  }
  return round;
}

absl::Status Writer::Append(std::span<const Record> records, Round& round, absl::Time deadline) {
  const Folder& folder = parts_.folder;
  if (!round.clearance.emptied.empty() || !round.clearance.kept.empty()) {
    KVD_RETURN_IF_ERROR(parts_.executor.Run(
        [&folder, all = std::move(round.clearance)] { return ClearInIndex(folder, all); },
        deadline));
  }
  if (round.records.empty()) return absl::OkStatus();

  std::vector<Piece> pieces;
  for (size_t i = 0; i < round.listings.size(); ++i) {
    AppendPieces(folder, i, round.listings[i], pieces);
  }
  const auto fill = [&](const Piece& piece, std::span<std::byte> buffer) {
    const Record& record = records[round.records[piece.record]];
    if (piece.offset == 0) stream_.Start(record, record.provenance);
    stream_.Write(piece.offset, buffer);
    round.listings[piece.record].checksum = stream_.checksum();
  };
  KVD_RETURN_IF_ERROR(lane_.Write(pieces, fill, deadline));

  std::vector<IndexChange> additions;
  additions.reserve(round.listings.size());
  for (size_t i = 0; i < round.listings.size(); ++i) {
    additions.push_back(Listed(records[round.records[i]], round.listings[i]));
  }
  KVD_RETURN_IF_ERROR(parts_.executor.Run(
      [&folder, all = std::move(additions)] { return ChangeIndex(folder, all); }, deadline));
  for (const Listing& listing : round.listings) parts_.catalog.Add(listing);
  for (const size_t i : round.records) parts_.meter.CountWritten(records[i].bytes);
  return absl::OkStatus();
}

}  // namespace kvdepot::tiers::disk
