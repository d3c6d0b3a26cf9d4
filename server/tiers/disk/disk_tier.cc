#include "server/tiers/disk/disk_tier.h"

#include <spdlog/spdlog.h>

#include "common/status.h"
#include "server/tiers/disk/files.h"

namespace kvdepot::tiers::disk {
namespace {

absl::Status Busy() { return absl::DeadlineExceededError("other calls kept the disk busy"); }

}  // namespace

DiskTier::DiskTier(const DiskOptions& options, std::unique_ptr<Folder> folder, Tokens tokens,
                   std::deque<Listing> listings)
    : folder_(std::move(folder)),
      catalog_(folder_->manifest(), std::move(tokens), std::move(listings)),
      uses_uring_(options.io == IoMode::kAuto) {
  const auto open_queue = [this] {
    if (!uses_uring_) return OpenThreadQueue();
    absl::StatusOr<std::unique_ptr<IoQueue>> queue = OpenUringQueue();
    if (queue.ok()) return *std::move(queue);
    spdlog::info("the disk tier uses threads: {}", MessageOf(queue.status()));
    uses_uring_ = false;
    return OpenThreadQueue();
  };
  writer_.Add(std::make_unique<Writer>(Writer::Parts{*folder_, catalog_, executor_, meter_},
                                       open_queue(), options.write_bytes_per_day));
  for (size_t i = 0; i < kReaders; ++i) readers_.Add(std::make_unique<Lane>(open_queue()));
}

absl::StatusOr<std::vector<Generation>> DiskTier::GenerationsOf(std::span<const Scope> scopes,
                                                                absl::Time /*deadline*/) {
  std::vector<Generation> generations;
  for (const Scope& scope : scopes) generations.push_back(catalog_.GenerationOf(scope));
  return generations;
}

std::vector<bool> DiskTier::Contains(std::span<const Record> records, absl::Time /*deadline*/) {
  std::vector<bool> found(records.size());
  if (read_backoff_.waiting()) return found;
  for (size_t i = 0; i < records.size(); ++i) {
    found[i] = catalog_.Find(RecordHeader::Of(records[i]).Id()).has_value();
  }
  return found;
}

std::vector<bool> DiskTier::Read(std::span<const Record> records, absl::Time deadline) {
  std::vector<bool> found(records.size());
  if (read_backoff_.waiting() || HasLostFiles()) return found;
  Note(TryRead(records, deadline, found), read_backoff_);
  return found;
}

absl::Status DiskTier::TryRead(std::span<const Record> records, absl::Time deadline,
                               std::vector<bool>& found) {
  const Pool<Lane>::Loan lane = readers_.Borrow(deadline);
  if (!lane) return Busy();
  std::vector<std::optional<Listing>> listings;
  std::vector<Piece> pieces;
  for (size_t i = 0; i < records.size(); ++i) {
    listings.push_back(catalog_.Find(RecordHeader::Of(records[i]).Id()));
    const std::optional<Listing>& listing = listings.back();
    if (!listing) continue;
    // The id does not cover the stored size, and the record's memory has room for no other.
    if (listing->bytes == records[i].bytes) {
      AppendPieces(*folder_, i, *listing, pieces);
    } else {
      ForgetDamaged(*listing);
    }
  }

  RecordChecksum checksum;
  absl::Status disk_status;
  const auto take = [&](const Piece& piece, absl::StatusOr<std::span<const std::byte>> bytes) {
    const Record& record = records[piece.record];
    const Listing& listing = *listings[piece.record];
    if (piece.offset == 0) checksum.Start(record);
    if (!bytes.ok()) {
      if (catalog_.Forget(listing)) disk_status.Update(bytes.status());
      return;
    }
    checksum.Add(*bytes);
    CopyToRecord(record, piece.offset, *bytes);
    if (piece.offset + piece.bytes < record.bytes) return;
    if (checksum.Finish() == listing.checksum) {
      found[piece.record] = true;
      meter_.CountRead(record.bytes);
    } else {
      ForgetDamaged(listing);
    }
  };
  const absl::Status status = lane->Read(pieces, take, deadline);
  return disk_status.ok() ? status : disk_status;
}

void DiskTier::ForgetDamaged(const Listing& listing) {
  if (!catalog_.Forget(listing)) return;
  meter_.CountFailure(absl::DataLossError(
      fmt::format("a record in {} is damaged; unless the machine lost power, check the disk",
                  folder_->name())));
}

Tally DiskTier::Write(std::span<const Record> records, WriteMode mode, absl::Time deadline) {
  Tally tally;
  if (!write_backoff_.waiting()) Note(TryWrite(records, mode, deadline, tally), write_backoff_);
  tally.failed = records.size() - tally.written - tally.present - tally.dropped;
  meter_.CountDropped(tally.dropped);
  return tally;
}

absl::Status DiskTier::TryWrite(std::span<const Record> records, WriteMode mode,
                                absl::Time deadline, Tally& tally) {
  const Pool<Writer>::Loan writer = writer_.Borrow(deadline);
  if (!writer) return Busy();
  if (HasLostFiles()) {
    KVD_RETURN_IF_ERROR(executor_.Run([this] { return ReplaceLostFiles(); }, deadline));
  }
  KVD_RETURN_IF_ERROR(writer->Write(records, mode, deadline, tally));
  if (mode == WriteMode::kBehind) return absl::OkStatus();
  return executor_.Run([this] { return folder_->Sync(); }, deadline);
}

absl::Status DiskTier::Purge(Breadth breadth, const Scope& scope, absl::Time deadline) {
  catalog_.Purge(breadth, scope);
  return Within("the purge may not outlast a restart (check the disk, and purge again)",
                executor_.Run([this] { return SaveTokens(); }, deadline));
}

Tier::Report DiskTier::GetReport() const {
  Report report = meter_.GetReport();
  const Catalog::Usage usage = catalog_.usage();
  report.mode = fmt::format("{}, {}", uses_uring_ ? "io_uring" : "threads",
                            folder_->direct() ? "direct" : "buffered");
  report.capacity_bytes = folder_->manifest().ring_bytes();
  report.used_bytes = usage.bytes;
  report.records = usage.records;
  report.reachable = !lost_files_ && !read_backoff_.failing() && !write_backoff_.failing();
  return report;
}

void DiskTier::Note(const absl::Status& status, Backoff& backoff) {
  if (status.ok()) {
    backoff.Succeed();
  } else if (absl::IsDeadlineExceeded(status)) {
    meter_.CountLateCall();
  } else if (backoff.Fail()) {
    meter_.CountFailure(Within("check the disk of " + folder_->name(), status));
  }
}

bool DiskTier::HasLostFiles() {
  if (lost_files_) return true;
  const absl::Status status = folder_->CheckFiles();
  if (status.ok()) return false;
  if (!lost_files_.exchange(true)) {
    catalog_.ForgetAll();
    meter_.CountFailure(status);
  }
  return true;
}

absl::Status DiskTier::ReplaceLostFiles() {
  if (!lost_files_) return absl::OkStatus();
  KVD_RETURN_IF_ERROR(folder_->MakeFiles());
  catalog_.ForgetAll();
  lost_files_ = false;
  return SaveTokens();
}

absl::Status DiskTier::SaveTokens() {
  absl::Status saved = ReplaceFile(folder_->tokens_path(), catalog_.tokens().Encode());
  if (saved.ok()) return saved;
  // Even a full disk can lose a file, and a restart without tokens is a purge of everything.
  meter_.CountFailure(Within("a restart will empty the tier (free some space)", saved));
  return RemoveFile(folder_->tokens_path());
}

}  // namespace kvdepot::tiers::disk
