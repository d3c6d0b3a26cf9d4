#pragma once

#include <map>
#include <string>
#include <vector>

#include "server/cache/object.h"

namespace kvdepot::depot {

// What decides which objects an instance can hit, in the form in which an operator is told of it.
// It never changes, and outlives the instance for as long as a lookup is remembered.
struct Profile {
  std::string tenant;
  std::string model;  // Its display name, if it has one.
  Key name_space{};
  uint32_t chunk_tokens = 0;
  std::map<std::string, std::string> options;  // All else, such as "revision" and "layout".
  std::vector<cache::Space> spaces;            // Of its attached ranks, each once.
};

}  // namespace kvdepot::depot
