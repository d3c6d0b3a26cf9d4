#pragma once

#include <absl/container/flat_hash_set.h>

#include <map>
#include <optional>
#include <string>

#include "server/cache/object.h"
#include "server/depot/ids.h"
#include "server/tiers/tier.h"

namespace kvdepot::depot {

// Which objects an operator means: with none of these, all.
struct Selection {
  bool Covers(const cache::Space& space) const {
    return namespaces ? namespaces->contains(space.name_space) : !tenant || tenant == space.tenant;
  }
  bool Covers(const tiers::Scope& scope) const {
    if (namespaces) return namespaces->contains(scope.name_space);
    return !tenant || TenantId(*tenant) == scope.tenant;
  }
  bool Covers(const Key& chunk) const { return !prompt || prompt->contains(chunk); }

  std::optional<std::string> tenant;
  std::optional<std::map<Key, Key>> namespaces;    // The id of each, and of its tenant.
  std::optional<absl::flat_hash_set<Key>> prompt;  // Only these chunks of them.
};

}  // namespace kvdepot::depot
