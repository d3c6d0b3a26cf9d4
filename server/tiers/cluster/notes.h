#pragma once

#include <absl/synchronization/mutex.h>

#include <map>

#include "server/tiers/cluster/session.h"

namespace kvdepot::tiers::cluster {

// The texts that all daemons of a cluster share. Each has its checksum under a second key, so that
// reading an unchanged one moves only a few bytes. Thread-safe.
class Notes {
 public:
  explicit Notes(const Servers& servers) : prefix_(servers.options.key_prefix + ":{tokens}:") {}

  // Unset if there is none.
  absl::StatusOr<std::optional<std::string>> Read(Session& session, const std::string& name,
                                                  absl::Time deadline);
  absl::Status Write(Session& session, const std::string& name, const std::string& text,
                     absl::Time deadline);

 private:
  struct Copy {
    std::string checksum;
    std::string text;
  };

  const std::string prefix_;

  absl::Mutex mutex_;
  std::map<std::string, Copy> last_read_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvdepot::tiers::cluster
