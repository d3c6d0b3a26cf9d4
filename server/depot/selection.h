#pragma once

#include <map>
#include <optional>
#include <string>

#include "kvdepot/key.h"

namespace kvdepot::depot {

// Which objects an operator means: with neither of these, all.
struct Selection {
  std::optional<std::string> tenant;
  std::optional<std::map<Key, std::string>> namespaces;  // The id of each, and its tenant.

  bool Covers(const std::string& tenant_name, const Key& name_space) const {
    return namespaces ? namespaces->contains(name_space) : !tenant || tenant == tenant_name;
  }
};

}  // namespace kvdepot::depot
