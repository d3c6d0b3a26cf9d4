#include "common/provenance.h"

#include <absl/time/clock.h>

#include <algorithm>
#include <array>
#include <bit>

#include "common/hash.h"

namespace kvdepot {

Provenance Provenance::Now(uint32_t salt) {
  return {static_cast<uint32_t>(absl::ToUnixSeconds(absl::Now())), salt};
}

uint32_t SaltTag(std::string_view salt) {
  if (salt.empty()) return 0;
  thread_local Hasher hasher;
  const Key digest = hasher.Add("kvdepot salt 1").Add(salt).Finish();
  return std::max(std::bit_cast<std::array<uint32_t, 4>>(digest).front(), 1U);
}

}  // namespace kvdepot
