#include "server/tiers/disk/writer.h"

#include <absl/time/clock.h>

#include "common/status.h"

namespace kvdepot::tiers::disk {

absl::Status Writer::Write(std::span<const Record> records, WriteMode mode, absl::Time deadline,
                           Tally& tally) {
  while (!records.empty()) {
    if (absl::Now() >= deadline) return absl::DeadlineExceededError("there was no time to write");
    Round round = Choose(records, mode, tally);
    KVD_RETURN_IF_ERROR(Append(round, deadline));
    tally.written += round.records.size();
  }
  return absl::OkStatus();
}

Writer::Round Writer::Choose(std::span<const Record>& records, WriteMode mode, Tally& tally) {
  // A round must not overwrite itself, and a short one loses little at a deadline.
  const Manifest& manifest = parts_.folder.manifest();
  const uint64_t most_bytes = std::min(64 * kMiB, manifest.ring_bytes() / 4);
  const uint64_t most_records = manifest.index_slots / 4;

  Round round;
  for (; !records.empty(); records = records.subspan(1)) {
    const Record& record = records.front();
    const uint64_t bytes = WholeBlocks(record.bytes);
    const bool is_full = round.bytes + bytes > most_bytes || round.records.size() >= most_records;
    if (is_full && !round.records.empty()) break;

    const Key id = RecordHeader::Of(record).Id();
    if (round.ids.contains(id) || parts_.catalog.IsFresh(id)) {
      ++tally.present;
    } else if (bytes == 0 || bytes > manifest.ring_bytes() ||
               record.generation != parts_.catalog.GenerationOf(record.scope) ||
               (mode == WriteMode::kBehind && !budget_.Spend(bytes, absl::Now()))) {
      ++tally.dropped;
    } else {
      round.records.push_back(&record);
      round.listings.push_back({id, record.scope, record.generation, record.bytes});
      round.ids.insert(id);
      round.bytes += bytes;
    }
  }
  return round;
}

absl::Status Writer::Append(Round& round, absl::Time deadline) {
  std::vector<uint32_t> emptied;
  std::vector<Piece> pieces;
  for (size_t i = 0; i < round.listings.size(); ++i) {
    parts_.catalog.Place(round.listings[i], emptied);
    AppendPieces(parts_.folder, i, round.listings[i], pieces);
  }
  std::vector<IndexChange> removals(emptied.size());
  for (size_t i = 0; i < emptied.size(); ++i) removals[i].slot = emptied[i];
  KVD_RETURN_IF_ERROR(Apply(std::move(removals), deadline));

  const auto fill = [&](const Piece& piece, std::span<std::byte> buffer) {
    const Record& record = *round.records[piece.record];
    if (piece.offset == 0) checksum_.Start(record);
    CopyFromRecord(record, piece.offset, buffer);
    checksum_.Add(buffer);
    round.listings[piece.record].checksum = checksum_.Finish();
  };
  KVD_RETURN_IF_ERROR(lane_.Write(pieces, fill, deadline));

  std::vector<IndexChange> additions;
  for (size_t i = 0; i < round.listings.size(); ++i) {
    additions.push_back(Listed(*round.records[i], round.listings[i]));
  }
  KVD_RETURN_IF_ERROR(Apply(std::move(additions), deadline));
  for (const Listing& listing : round.listings) {
    parts_.catalog.Add(listing);
    parts_.meter.CountWritten(listing.bytes);
  }
  return absl::OkStatus();
}

absl::Status Writer::Apply(std::vector<IndexChange> changes, absl::Time deadline) {
  if (changes.empty()) return absl::OkStatus();
  return parts_.executor.Run(
      [&folder = parts_.folder, all = std::move(changes)] { return ChangeIndex(folder, all); },
      deadline);
}

}  // namespace kvdepot::tiers::disk
