#include "server/tiers/disk/disk_set.h"

#include <future>

#include "common/status.h"

namespace kvdepot::tiers::disk {

// Shares the records of one call among the folders. The set's generation of a scope is the XOR of
// the folders', so it changes as soon as any of them is purged.
class DiskSet::Call {
 public:
  Call(const DiskSet& set, std::span<const Record> records)
      : folders_(set.folders_), records_(records), shares_(folders_.size()) {}

  // The folders' generations of a scope, and then the set's.
  const std::vector<Generation>& GenerationsOf(const Scope& scope) {
    const auto [at, is_new] = generations_.try_emplace(scope);
    if (!is_new) return at->second;
    Generation all = 0;
    for (const std::unique_ptr<DiskTier>& folder : folders_) {
      all ^= at->second.emplace_back(folder->GenerationOf(scope));
    }
    at->second.push_back(all);
    return at->second;
  }

  bool IsPurged(size_t record) {
    return records_[record].generation != GenerationsOf(records_[record].scope).back();
  }

  // The folder that has the record. Neighbours mostly share one, so that of the last is asked
  // first.
  std::optional<size_t> Locate(size_t record) {
    if (IsPurged(record)) return std::nullopt;
    for (size_t i = 0; i < folders_.size(); ++i) {
      const size_t folder = (last_found_ + i) % folders_.size();
      if (folders_[folder]->Has(As(folder, record))) return last_found_ = folder;
    }
    return std::nullopt;
  }

  void Assign(size_t record, size_t folder) {
    shares_[folder].records.push_back(As(folder, record));
    shares_[folder].places.push_back(record);
  }

  // Gives each folder what has been assigned to it, and puts its answers in their records' places.
  template <typename T, typename Work>
  void Run(Work work, std::vector<T>& answers) {
    const std::vector<Share> shares = std::exchange(shares_, std::vector<Share>(folders_.size()));
    std::vector<std::pair<const Share*, std::future<std::vector<T>>>> tasks;
    for (size_t i = 0; i < shares.size(); ++i) {
      if (shares[i].records.empty()) continue;
      // The first runs on this thread, once the others have started.
      const std::launch launch = tasks.empty() ? std::launch::deferred : std::launch::async;
      tasks.emplace_back(&shares[i], std::async(launch, work, i, std::span(shares[i].records)));
    }
    for (auto& [share, task] : tasks) {
      const std::vector<T> got = task.get();
      for (size_t i = 0; i < got.size(); ++i) answers[share->places[i]] = got[i];
    }
  }

 private:
  struct Share {
    std::vector<Record> records;
    std::vector<size_t> places;  // In the call.
  };

  Record As(size_t folder, size_t record) {
    Record own = records_[record];
    own.generation = GenerationsOf(own.scope)[folder];
    return own;
  }

  const std::span<const std::unique_ptr<DiskTier>> folders_;
  const std::span<const Record> records_;
  std::map<Scope, std::vector<Generation>> generations_;
  std::vector<Share> shares_;
  size_t last_found_ = 0;
};

absl::StatusOr<std::vector<Lineage>> DiskSet::LineagesOf(std::span<const Scope> scopes,
                                                         absl::Time /*deadline*/) {
  Call call(*this, {});
  std::vector<Lineage> lineages;
  for (const Scope& scope : scopes) lineages.push_back({call.GenerationsOf(scope).back()});
  return lineages;
}

std::vector<bool> DiskSet::Contains(std::span<const Record> records, absl::Time /*deadline*/) {
  Call call(*this, records);
  std::vector<bool> found(records.size());
  for (size_t i = 0; i < records.size(); ++i) found[i] = call.Locate(i).has_value();
  return found;
}

std::vector<bool> DiskSet::Read(std::span<const Record> records, absl::Time deadline) {
  Call call(*this, records);
  for (size_t i = 0; i < records.size(); ++i) {
    if (const std::optional<size_t> folder = call.Locate(i)) call.Assign(i, *folder);
  }
  std::vector<bool> found(records.size());
  call.Run([&](size_t folder,
               std::span<const Record> share) { return folders_[folder]->Read(share, deadline); },
           found);
  return found;
}

std::vector<Outcome> DiskSet::Write(std::span<const Record> records, WriteMode mode,
                                    absl::Time deadline) {
  const size_t count = folders_.size();
  Call call(*this, records);
  std::vector outcomes(records.size(), Outcome::kFailed);
  std::vector<size_t> homes(records.size());
  for (size_t i = 0; i < records.size(); ++i) {
    if (call.IsPurged(i)) outcomes[i] = Outcome::kPurged;
    homes[i] = call.Locate(i).value_or(records[i].placement.branch % count);
  }
  const auto write = [&](size_t folder, std::span<const Record> share) {
    return folders_[folder]->Write(share, mode, deadline);
  };
  for (size_t attempt = 0; attempt < count && absl::Now() < deadline; ++attempt) {
    const std::vector<Outcome> before = outcomes;
    for (size_t i = 0; i < records.size(); ++i) {
      if (outcomes[i] != Outcome::kFailed && outcomes[i] != Outcome::kNoRoom) continue;
      // The branches of a folder that fails are spread over all the others.
      const size_t spread = records[i].placement.branch / count;
      const size_t step = attempt == 0 ? 0 : 1 + (spread + attempt) % (count - 1);
      call.Assign(i, (homes[i] + step) % count);
    }
    call.Run(write, outcomes);
    // What a sound folder has no room for has not failed because a broken one was tried too.
    for (size_t i = 0; i < records.size(); ++i) {
      if (outcomes[i] == Outcome::kFailed) outcomes[i] = before[i];
    }
  }
  return outcomes;
}

void DiskSet::Hold(bool hold) {
  for (const std::unique_ptr<DiskTier>& folder : folders_) folder->Hold(hold);
}

absl::Status DiskSet::Purge(Breadth breadth, const Scope& scope, absl::Time deadline) {
  const absl::MutexLock lock(&purge_mutex_);
  uint64_t serial = 0;
  for (const std::unique_ptr<DiskTier>& folder : folders_) {
    serial = std::max(serial, folder->NextSerial());
  }
  const absl::Status status = InEachFolder(
      [&](DiskTier& folder) { return folder.PurgeAs(serial, breadth, scope, deadline); });
  return Within(
      "a folder has missed the purge, and learns of it only when it opens beside one that has not "
      "(repair it and restart, or take it out of disk.path)",
      status);
}

absl::Status DiskSet::InEachFolder(const std::function<absl::Status(DiskTier&)>& work) const {
  std::vector<std::future<absl::Status>> tasks;
  tasks.reserve(folders_.size());
  for (const std::unique_ptr<DiskTier>& folder : folders_) {
    tasks.push_back(std::async(std::launch::async, work, std::ref(*folder)));
  }
  absl::Status status = left_out_.empty() ? absl::OkStatus() : left_out_.front();
  for (std::future<absl::Status>& task : tasks) status.Update(task.get());
  return status;
}

absl::StatusOr<Amount> DiskSet::Run(const Sweep& sweep) {
  absl::Mutex mutex;
  Amount all;
  KVD_RETURN_IF_ERROR(InEachFolder([&](DiskTier& folder) -> absl::Status {
    KVD_ASSIGN_OR_RETURN(const Amount found, folder.Run(sweep));
    const absl::MutexLock lock(&mutex);
    all += found;
    return absl::OkStatus();
  }));
  return all;
}

absl::StatusOr<std::vector<std::string>> DiskSet::ReadNote(const std::string& name,
                                                           absl::Time deadline) {
  std::vector<std::string> copies;
  for (const std::unique_ptr<DiskTier>& folder : folders_) {
    KVD_ASSIGN_OR_RETURN(std::vector<std::string> copy, folder->ReadNote(name, deadline));
    std::ranges::move(copy, std::back_inserter(copies));
  }
  return copies;
}

absl::Status DiskSet::WriteNote(const std::string& name, const std::string& text,
                                absl::Time deadline) {
  return InEachFolder([&](DiskTier& folder) { return folder.WriteNote(name, text, deadline); });
}

std::map<Scope, Amount> DiskSet::Holdings() const {
  std::map<Scope, Amount> all;
  for (const std::unique_ptr<DiskTier>& folder : folders_) {
    for (const auto& [scope, amount] : folder->Holdings()) all[scope] += amount;
  }
  return all;
}

void DiskSet::SetQuota(const Key& tenant, std::optional<uint64_t> bytes) {
  if (bytes) *bytes /= folders_.size();
  for (const std::unique_ptr<DiskTier>& folder : folders_) folder->SetQuota(tenant, bytes);
}

Tier::Report DiskSet::GetReport() const {
  Report all{.name = "disk", .failures = left_out_.size()};
  size_t working = 0;
  for (const std::unique_ptr<DiskTier>& folder : folders_) {
    const Report one = folder->GetReport();
    all.capacity_bytes += one.capacity_bytes;
    all.used_bytes += one.used_bytes;
    all.records += one.records;
    all.read_bytes += one.read_bytes;
    all.written_bytes += one.written_bytes;
    all.failures += one.failures;
    all.late_calls += one.late_calls;
    working += one.reachable ? 1 : 0;
    if (all.mode.find(one.mode) == std::string::npos) all.mode += "; " + one.mode;
    if (!one.reachable || all.last_error.ok()) all.last_error = one.last_error;
  }
  if (!left_out_.empty()) all.last_error = left_out_.front();
  all.reachable = working > 0;
  all.mode = fmt::format("{} of {} folders working{}", working, folders_.size() + left_out_.size(),
                         all.mode);
  return all;
}

}  // namespace kvdepot::tiers::disk
