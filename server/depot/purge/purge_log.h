#pragma once

#include <absl/functional/function_ref.h>
#include <absl/synchronization/mutex.h>

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>

#include "server/depot/purge/target.h"

namespace kvdepot::depot {

// The latest purge of each target. Daemons that share a cluster merge their logs, which is how a
// purge reaches them all. Thread-safe.
//
// A tier cannot find the records of a model or a salt, so their purges take effect here: every
// later record of theirs has another id. Such an entry must stay until a purge of its whole tenant
// has replaced it.
class PurgeLog {
 public:
  static constexpr size_t kMostEntries = 30'000;

  struct Entry {
    // The time in microseconds, or one more than the highest before. The second is 0, or that of
    // the last purge that also erased.
    uint64_t purged = 0;
    uint64_t erased = 0;
    uint32_t epoch = 0;  // The cache's, from when this daemon learnt of it.
  };
  using Entries = std::map<PurgeTarget, Entry>;

  // How the purges of its model and its salt change an object's records.
  struct Rekeying {
    Key mask{};                // For the id of its space, by XOR.
    uint32_t since_epoch = 0;  // An earlier object may have been purged, and is not to be written.
  };

  // docs/formats.md has the format. Decode throws a JSON exception if it is not that.
  static nlohmann::json Encode(const Entries& entries);
  static Entries Decode(const nlohmann::json& list);

  // Those of the entries that this log would change for.
  Entries NewsIn(const Entries& entries) const;
  // `new_epoch` is called as the entries take effect.
  void Add(const Entries& entries, absl::FunctionRef<uint32_t()> new_epoch);

  Rekeying RekeyingOf(const PurgeSubject& subject) const;
  // The serial of the latest purge that covered it; 0 if none has.
  uint64_t LatestOf(const PurgeSubject& subject) const;
  uint64_t NextSerial() const;
  Entries entries() const;
  // Grows with each change.
  uint64_t version() const;

 private:
  // Whether a later purge of its whole tenant has done all that it did.
  bool IsReplaced(const PurgeTarget& target, const Entry& entry) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_serial_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t version_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvdepot::depot
