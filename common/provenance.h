#pragma once

#include <cstdint>
#include <string_view>

namespace kvdepot {

// When an engine stored an object, and for which of its users. It stays with the object in every
// tier, so that a maximum age and a purge by salt can find it. A release that did not record it has
// left zeros.
struct Provenance {
  // For a store that begins now.
  static Provenance Now(uint32_t salt);

  bool operator==(const Provenance&) const = default;
  bool is_unknown() const { return *this == Provenance(); }

  uint32_t stored_at = 0;  // Whole seconds since 1970.
  uint32_t salt = 0;       // From SaltTag.
};

// 0 for the empty salt, and for no other. If two salts share a tag, a purge of one takes both.
uint32_t SaltTag(std::string_view salt);

}  // namespace kvdepot
