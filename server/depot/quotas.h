#pragma once

#include <absl/synchronization/mutex.h>

#include <map>
#include <optional>
#include <string>

#include "server/cache/cache.h"
#include "server/depot/notes.h"

namespace kvdepot::depot {

// The tenants' quotas: those of the settings, and over them those that an operator has set. The
// latter hold, also across restarts, until the same quota changes in the settings. Thread-safe.
class Quotas {
 public:
  enum class Tier : uint8_t { kHostPool, kDisk };
  using Name = std::pair<std::string, Tier>;  // With the tenant.
  using Table = std::map<Name, uint64_t>;

  // All three must outlive it.
  Quotas(cache::Cache& cache, const LowerTiers& tiers, const Notes& notes)
      : cache_(cache), tiers_(tiers), notes_(notes) {}

  // Before the others.
  absl::Status Load();
  // These two evict what a tenant holds beyond its quota.
  void Configure(Table settings);
  absl::Status Set(const Name& name, std::optional<uint64_t> bytes);

  Table in_effect() const;

 private:
  struct Override {
    std::optional<uint64_t> bytes;
    std::optional<uint64_t> setting;  // What the settings said at the time.
  };

  void Apply() ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  absl::Status Save() const ABSL_SHARED_LOCKS_REQUIRED(change_mutex_);

  cache::Cache& cache_;
  const LowerTiers& tiers_;
  const Notes& notes_;

  absl::Mutex change_mutex_;  // Held through evictions.
  Table settings_ ABSL_GUARDED_BY(change_mutex_);
  std::map<Name, Override> overrides_ ABSL_GUARDED_BY(change_mutex_);

  mutable absl::Mutex mutex_;
  Table in_effect_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::depot
