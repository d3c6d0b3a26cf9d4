// The ids under which the lower tiers and the purge log know names. They are a stored format.

#pragma once

#include <string>
#include <vector>

#include "common/hash.h"

namespace kvdepot::depot {

inline Key TenantId(const std::string& tenant) {
  return Hasher().Add("kvdepot tenant 1").Add(tenant).Finish();
}

inline Key ModelId(const std::string& model) {
  return Hasher().Add("kvdepot model 1").Add(model).Finish();
}

// Those of all the names by which an operator may know a namespace.
inline std::vector<Key> ModelIds(const std::string& model, const std::string& display_name) {
  if (display_name.empty() || display_name == model) return {ModelId(model)};
  return {ModelId(model), ModelId(display_name)};
}

}  // namespace kvdepot::depot
