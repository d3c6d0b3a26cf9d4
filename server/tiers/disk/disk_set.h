#pragma once

#include "server/tiers/disk/disk_tier.h"

namespace kvdepot::tiers::disk {

// One tier over several folders, each of which is a whole disk tier with tokens of its own. A
// record is found wherever it is, so the folders may change between starts. A new one goes to the
// folder of its branch, or to another if that one fails. The folders of a call work in parallel.
class DiskSet final : public Tier {
 public:
  // `left_out` has the errors of the folders that did not open. `folders` is not empty.
  DiskSet(std::vector<std::unique_ptr<DiskTier>> folders, std::vector<absl::Status> left_out)
      : folders_(std::move(folders)), left_out_(std::move(left_out)) {}

  absl::StatusOr<std::vector<Lineage>> LineagesOf(std::span<const Scope> scopes,
                                                  absl::Time deadline) override;
  std::vector<bool> Contains(std::span<const Record> records, absl::Time deadline) override;
  std::vector<bool> Read(std::span<const Record> records, absl::Time deadline) override;
  std::vector<Outcome> Write(std::span<const Record> records, WriteMode mode,
                             absl::Time deadline) override;
  void Hold(bool hold) override;
  double ShareOf(uint64_t bytes, const Key& tenant) const override {
    return folders_.front()->ShareOf(bytes, tenant);
  }
  // Branches choose their folders by a hash, so some will choose the same.
  size_t branches_at_once() const override { return 2 * folders_.size(); }
  // Fails unless it reaches every folder, also those that are left out.
  absl::Status Purge(Breadth breadth, const Scope& scope, absl::Time deadline) override;
  absl::StatusOr<Amount> Run(const Sweep& sweep) override;
  absl::StatusOr<std::vector<std::string>> ReadNote(const std::string& name,
                                                    absl::Time deadline) override;
  absl::Status WriteNote(const std::string& name, const std::string& text,
                         absl::Time deadline) override;
  std::map<Scope, Amount> Holdings() const override;
  // Each folder gets an equal part of it.
  void SetQuota(const Key& tenant, std::optional<uint64_t> bytes) override;
  Report GetReport() const override;

 private:
  class Call;

  // In parallel, so that a folder that hangs leaves the others their time. Fails if any fails, or
  // is left out.
  absl::Status InEachFolder(const std::function<absl::Status(DiskTier&)>& work) const;

  const std::vector<std::unique_ptr<DiskTier>> folders_;
  const std::vector<absl::Status> left_out_;
  absl::Mutex purge_mutex_;
};

}  // namespace kvdepot::tiers::disk
