#pragma once

#include <absl/container/flat_hash_map.h>

#include "server/tiers/disk/format.h"

namespace kvdepot::tiers::disk {

// The purge tokens of a disk tier. A tenant or namespace has one only once it has been purged.
// Not thread-safe.
class Tokens {
 public:
  // As after a purge of everything.
  Tokens() { Renew(Breadth::kEverything, {}); }

  // Unset if the bytes are damaged.
  static std::optional<Tokens> Decode(std::span<const std::byte> bytes);
  std::vector<std::byte> Encode() const;

  void Renew(Breadth breadth, const Scope& scope);
  Generation GenerationOf(const Scope& scope) const;

  size_t size() const { return by_id_.size(); }

 private:
  absl::flat_hash_map<Key, Key> by_id_;
};

}  // namespace kvdepot::tiers::disk
