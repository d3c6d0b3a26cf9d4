#pragma once

#include <absl/container/flat_hash_map.h>

#include <filesystem>

#include "server/tiers/disk/format.h"

namespace kvdepot::tiers::disk {

// One purge. Its serial is the same in all folders that it reached, and above all earlier ones.
struct NumberedPurge {
  uint64_t serial = 0;
  Key token_id{};

  auto operator<=>(const NumberedPurge&) const = default;
};

// The purge tokens of one folder. A tenant or namespace has one only once it has been purged.
// Not thread-safe.
class Tokens {
 public:
  // Under these, no existing record is found.
  Tokens();

  // Unset if the file is missing or damaged.
  static absl::StatusOr<std::optional<Tokens>> Read(const std::filesystem::path& file);
  std::vector<std::byte> Encode() const;

  // Whether neither this purge has been applied, nor a later one of the same token or of all.
  bool Lacks(const NumberedPurge& purge) const;
  // Returns whether everything is purged, as it also is when there would be too many tokens.
  bool Apply(const NumberedPurge& purge, size_t most_tokens);
  // Those that the tokens still show, in any order.
  std::vector<NumberedPurge> purges() const;
  uint64_t NextSerial() const;

  Generation GenerationOf(const Scope& scope) const;

 private:
  absl::flat_hash_map<Key, Key> by_id_;
};

}  // namespace kvdepot::tiers::disk
