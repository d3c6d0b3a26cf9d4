// What the catalog of a surviving pool says about spaces and objects. See docs/formats.md.

#pragma once

#include <optional>
#include <string>

#include "server/cache/object.h"

namespace kvdepot::cache {

// Objects name their space by a serial number, which a purge takes out of use for good.
struct SpaceLabel {
  // Requires that the space has a description.
  std::string Encode() const;
  static std::optional<SpaceLabel> Decode(std::string_view label);

  uint64_t serial = 0;
  Space space;
};

struct ObjectLabel {
  std::string_view Encode() const { return {reinterpret_cast<const char*>(this), sizeof(*this)}; }
  static std::optional<ObjectLabel> Decode(std::string_view label);

  uint64_t serial = 0;
  Key key{};
  Key parent{};
  uint32_t position = 0;
  uint32_t coded = 0;
  Provenance provenance;
};

// An object's place in the order of eviction.
struct ObjectHint {
  uint64_t Encode() const { return last_use << 2 | (held ? 2 : 0) | (spare ? 1 : 0); }
  static ObjectHint Decode(uint64_t hint) { return {hint >> 2, (hint & 2) != 0, (hint & 1) != 0}; }

  uint64_t last_use = 0;
  bool held = false;
  bool spare = false;
};

}  // namespace kvdepot::cache
