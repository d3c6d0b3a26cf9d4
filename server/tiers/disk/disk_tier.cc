#include "server/tiers/disk/disk_tier.h"

#include <spdlog/spdlog.h>

#include <future>

#include "common/status.h"
#include "server/tiers/disk/files.h"
#include "server/tiers/note_files.h"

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

absl::StatusOr<std::vector<Lineage>> DiskTier::LineagesOf(std::span<const Scope> scopes,
                                                          absl::Time /*deadline*/) {
  std::vector<Lineage> lineages;
  for (const Scope& scope : scopes) lineages.push_back({catalog_.GenerationOf(scope)});
  return lineages;
}

std::optional<Listing> DiskTier::Find(const Record& record) const {
  const std::optional<Listing> listing = catalog_.Find(RecordHeader::Of(record).Id());
  if (!listing) return std::nullopt;
  if (record.found != nullptr) *record.found = listing->provenance;
  return listing->provenance.stored_at >= record.oldest ? listing : std::nullopt;
}

bool DiskTier::Has(const Record& record) const { return !read_backoff_.waiting() && Find(record); }

std::vector<bool> DiskTier::Contains(std::span<const Record> records, absl::Time /*deadline*/) {
  std::vector<bool> found(records.size());
  for (size_t i = 0; i < records.size(); ++i) found[i] = Has(records[i]);
  return found;
}

std::vector<bool> DiskTier::Read(std::span<const Record> records, absl::Time deadline) {
  // One core decrypts more slowly than a fast drive reads, so two share a long read.
  constexpr uint64_t kLongReadBytes = 8 * kMiB;
  if (records.size() < 2 || records.front().cipher == nullptr ||
      records.size() * records.front().bytes < kLongReadBytes) {
    return ReadInOneLane(records, deadline);
  }
  const size_t half = records.size() / 2;
  auto second = std::async(std::launch::async, &DiskTier::ReadInOneLane, this,
                           records.subspan(half), deadline);
  std::vector<bool> found = ReadInOneLane(records.first(half), deadline);
  std::ranges::copy(second.get(), std::back_inserter(found));
  return found;
}

std::vector<bool> DiskTier::ReadInOneLane(std::span<const Record> records, absl::Time deadline) {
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
    listings.push_back(Find(records[i]));
    const std::optional<Listing>& listing = listings.back();
    if (!listing) continue;
    // The id does not cover the stored size, and the record's memory has room for no other.
    if (listing->bytes == BytesOnDisk(RecordHeader::Of(records[i]))) {
      AppendPieces(*folder_, i, *listing, pieces);
    } else {
      ForgetDamaged(*listing);
    }
  }

  RecordStream stream;
  absl::Status disk_status;
  const auto take = [&](const Piece& piece, absl::StatusOr<std::span<const std::byte>> bytes) {
    const Record& record = records[piece.record];
    const Listing& listing = *listings[piece.record];
    if (piece.offset == 0) stream.Start(record, listing.provenance);
    if (!bytes.ok()) {
      if (catalog_.Forget(listing)) disk_status.Update(bytes.status());
      return;
    }
    stream.Read(piece.offset, *bytes);
    if (piece.offset + piece.bytes < listing.bytes) return;
    if (stream.IsIntact(listing.checksum)) {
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
  meter_.CountFailure(absl::DataLossError(fmt::format(
      "a record in {} is damaged or forged; unless the machine lost power, check the disk",
      folder_->name())));
}

std::vector<Outcome> DiskTier::Write(std::span<const Record> records, WriteMode mode,
                                     absl::Time deadline) {
  std::vector outcomes(records.size(), Outcome::kFailed);
  if (!write_backoff_.waiting()) Note(TryWrite(records, mode, deadline, outcomes), write_backoff_);
  return outcomes;
}

absl::Status DiskTier::TryWrite(std::span<const Record> records, WriteMode mode,
                                absl::Time deadline, std::span<Outcome> outcomes) {
  const Pool<Writer>::Loan writer = writer_.Borrow(deadline);
  if (!writer) return Busy();
  if (HasLostFiles()) {
    KVD_RETURN_IF_ERROR(executor_.Run([this] { return ReplaceLostFiles(); }, deadline));
  }
  KVD_RETURN_IF_ERROR(writer->Write(records, mode, deadline, outcomes));
  if (mode == WriteMode::kBehind) return absl::OkStatus();
  absl::Status synced = executor_.Run([this] { return folder_->Sync(); }, deadline);
  if (!synced.ok()) std::ranges::fill(outcomes, Outcome::kFailed);
  return synced;
}

absl::Status DiskTier::PurgeAs(uint64_t serial, Breadth breadth, const Scope& scope,
                               absl::Time deadline) {
  catalog_.Purge(breadth, scope, serial);
  return Within("the purge may not outlast a restart (check the disk, and purge again)",
                executor_.Run([this] { return SaveTokens(); }, deadline));
}

absl::StatusOr<std::vector<std::string>> DiskTier::ReadNote(const std::string& name,
                                                            absl::Time /*deadline*/) {
  KVD_ASSIGN_OR_RETURN(std::optional<std::string> text, ReadNoteIn(folder_->path(), name));
  return text ? std::vector{*std::move(text)} : std::vector<std::string>();
}

absl::Status DiskTier::WriteNote(const std::string& name, const std::string& text,
                                 absl::Time deadline) {
  return executor_.Run([this, name, text] { return WriteNoteIn(folder_->path(), name, text); },
                       deadline);
}

Tier::Report DiskTier::GetReport() const {
  Report report = meter_.GetReport();
  const Amount usage = catalog_.usage();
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
