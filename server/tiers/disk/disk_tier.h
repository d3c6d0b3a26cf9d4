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

  absl::StatusOr<std::vector<Lineage>> LineagesOf(std::span<const Scope> scopes,
                                                  absl::Time deadline) override;
  std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) override;
  std::vector<bool> Read(std::span<const Record> records, absl::Time deadline) override;
  std::vector<Outcome> Write(std::span<const Record> records, WriteMode mode,
                             absl::Time deadline) override;
  void Hold(bool hold) override { catalog_.Hold(hold); }
  double ShareOf(uint64_t bytes, const Key& tenant) const override {
    return catalog_.ShareOf(bytes, tenant);
  }
  absl::Status Purge(Breadth breadth, const Scope& scope, absl::Time deadline) override {
    return PurgeAs(NextSerial(), breadth, scope, deadline);
  }
  absl::StatusOr<Amount> Run(const Sweep& sweep) override;
  absl::StatusOr<std::vector<std::string>> ReadNote(const std::string& name,
                                                    absl::Time deadline) override;
  absl::Status WriteNote(const std::string& name, const std::string& text,
                         absl::Time deadline) override;
  std::map<Scope, Amount> Holdings() const override { return catalog_.Holdings(); }
  void SetQuota(const Key& tenant, std::optional<uint64_t> bytes) override {
    catalog_.SetQuota(tenant, bytes);
  }
  Report GetReport() const override;

  // For one scope or record.
  Generation GenerationOf(const Scope& scope) const { return catalog_.GenerationOf(scope); }
  bool Has(const Record& record) const;
  // For a purge of several folders, which gives them all one serial.
  uint64_t NextSerial() const { return catalog_.tokens().NextSerial(); }
  absl::Status PurgeAs(uint64_t serial, Breadth breadth, const Scope& scope, absl::Time deadline);

 private:
  std::vector<bool> ReadInOneLane(std::span<const Record> records, absl::Time deadline);
  absl::Status TryRead(std::span<const Record> records, absl::Time deadline,
                       std::vector<bool>& found);
  absl::Status TryWrite(std::span<const Record> records, WriteMode mode, absl::Time deadline,
                        std::span<Outcome> outcomes);
  // Finds a record that is not too old, and tells what it has found.
  std::optional<Listing> Find(const Record& record) const;
  // Repeats the step while it returns true.
  absl::Status InSteps(const Sweep& sweep, absl::FunctionRef<absl::StatusOr<bool>(Writer&)> step);
  void ForgetDamaged(const Listing& listing);
  // Books how a call ended.
  void Note(const absl::Status& status, Backoff& backoff);
  // Forgets all records if files have gone.
  bool HasLostFiles();

  // These two run on the executor.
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
