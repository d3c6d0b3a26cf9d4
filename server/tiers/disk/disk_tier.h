#pragma once

#include <atomic>

#include "server/tiers/backoff.h"
#include "server/tiers/disk/writer.h"
#include "server/tiers/pool.h"

namespace kvdepot::tiers::disk {

// A ring of records on a local disk. One call writes at a time, and four can read meanwhile. A
// reader pins nothing: if the writer overtakes it, the checksum makes its record a miss.
class DiskTier final : public Tier {
 public:
  static constexpr size_t kReaders = 4;

  DiskTier(const DiskOptions& options, std::unique_ptr<Folder> folder, Tokens tokens,
           std::deque<Listing> listings);

  absl::StatusOr<std::vector<Generation>> GenerationsOf(std::span<const Scope> scopes,
                                                        absl::Time deadline) override;
  std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) override;
  std::vector<bool> Read(std::span<const Record> records, absl::Time deadline) override;
  Tally Write(std::span<const Record> records, WriteMode mode, absl::Time deadline) override;
  absl::Status Purge(Breadth breadth, const Scope& scope, absl::Time deadline) override;
  Report GetReport() const override;

 private:
  absl::Status TryRead(std::span<const Record> records, absl::Time deadline,
                       std::vector<bool>& found);
  absl::Status TryWrite(std::span<const Record> records, WriteMode mode, absl::Time deadline,
                        Tally& tally);
  void ForgetDamaged(const Listing& listing);
  // Books how a call ended.
  void Note(const absl::Status& status, Backoff& backoff);
  // Forgets all records if files have gone.
  bool HasLostFiles();

  // These two are executor.
  absl::Status ReplaceLostFiles();
  absl::Status SaveTokens();

  const std::unique_ptr<Folder> folder_;
  Catalog catalog_;
  Meter meter_{"disk"};
  Backoff read_backoff_;
  Backoff write_backoff_;  // Apart, since a full disk can still be read.
  std::atomic<bool> lost_files_ = false;
  bool uses_uring_ = false;
  Pool<Lane> readers_;
  Pool<Writer> writer_;

  DeadlineExecutor executor_;  // Last, so that they end first.
};

}  // namespace kvdepot::tiers::disk
