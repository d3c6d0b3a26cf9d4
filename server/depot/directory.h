#pragma once

#include <absl/synchronization/mutex.h>

#include <map>
#include <nlohmann/json_fwd.hpp>

#include "server/depot/account.h"
#include "server/depot/notes.h"

namespace kvdepot::depot {

// The names of the namespaces that have been used here, or by any daemon of the cluster. The lower
// tiers know only their ids. Thread-safe.
class Directory {
 public:
  struct Entry {
    PurgeSubject SubjectAs(const Key& id) const { return {{tenant_id, id}, model_ids}; }

    std::string tenant;
    std::string model;
    std::string revision;
    std::string display_name;
    uint64_t attached = 0;    // These two are microseconds since 1970.
    uint64_t in_cluster = 0;  // When a daemon last said that it uses the cluster for it, or 0.
    Key tenant_id{};
    std::vector<Key> model_ids;
  };
  using Entries = std::map<Key, Entry>;

  // All three must outlive it.
  Directory(const Notes& notes, const LowerTiers& tiers, const PurgeLog& purges,
            absl::Duration cluster_expiry)
      : notes_(notes), tiers_(tiers), purges_(purges), cluster_expiry_(cluster_expiry) {}

  absl::Status Load();
  // Saves the directory if the account is new to it. May be slow.
  void Add(const Account& account);
  // Merges it with the cluster's, and says there which of these accounts have been used since the
  // last call. A failure is repaired by a later call.
  void Share(std::span<const std::shared_ptr<Account>> accounts);

  Entries entries() const;
  // Whether the cluster is likely to hold some of it.
  bool IsInCluster(const Key& id, const Entry& entry) const;

 private:
  void Merge(const nlohmann::json& note) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Put(const Key& id, Entry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  nlohmann::json Encode(bool for_cluster) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  const Notes& notes_;
  const LowerTiers& tiers_;
  const PurgeLog& purges_;
  const absl::Duration cluster_expiry_;

  absl::Mutex save_mutex_;
  mutable absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  std::string shared_text_ ABSL_GUARDED_BY(mutex_);  // What the cluster had, if it lacked nothing.
};

}  // namespace kvdepot::depot
