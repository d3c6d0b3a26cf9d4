#pragma once

#include <optional>
#include <vector>

#include "kvdepot/key.h"

namespace kvdepot::cache {

// Consecutive chunks of one prompt.
struct Chain {
  std::vector<Key> keys;
  uint32_t position = 0;  // Of the first key in the prompt.
  Key parent{};           // The key before it, unless the position is 0.
  bool ends_request = false;
  std::optional<uint64_t> instance;  // The engine that computed it.
  bool is_fetched = false;           // From a lower tier, for a lookup that will follow.
  uint32_t salt = 0;                 // As in Provenance.
};

}  // namespace kvdepot::cache
