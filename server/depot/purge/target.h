#pragma once

#include <array>
#include <bit>
#include <compare>
#include <cstdint>
#include <vector>

#include "server/tiers/tier.h"

namespace kvdepot::depot {

// What one purge covers.
struct PurgeTarget {
  enum Kind : uint8_t { kAll, kNamespace, kModel, kSalt };

  static Key SaltId(uint32_t salt) { return std::bit_cast<Key>(std::array<uint32_t, 4>{salt}); }

  auto operator<=>(const PurgeTarget&) const = default;
  // The tiers have purge tokens for the first two kinds. The others change the ids of records.
  bool has_token() const { return kind <= kNamespace; }
  uint32_t salt() const { return std::bit_cast<std::array<uint32_t, 4>>(id).front(); }

  Kind kind = kAll;
  Key tenant{};  // A TenantId; zeros for every tenant.
  Key id{};      // Of the namespace, the model or the salt.
};

// All that a purge could name an object by.
struct PurgeSubject {
  // Calls visit(target) for each target that covers it.
  template <typename Visitor>
  void ForEachTarget(Visitor visit) const {
    visit(PurgeTarget{PurgeTarget::kNamespace, scope.tenant, scope.name_space});
    for (const Key& tenant : {Key{}, scope.tenant}) {
      visit(PurgeTarget{PurgeTarget::kAll, tenant});
      for (const Key& model : models) visit(PurgeTarget{PurgeTarget::kModel, tenant, model});
      if (salt != 0) visit(PurgeTarget{PurgeTarget::kSalt, tenant, PurgeTarget::SaltId(salt)});
    }
  }

  // `targets` is a set, or a map by target.
  bool IsIn(const auto& targets) const {
    bool found = false;
    ForEachTarget([&](const PurgeTarget& target) { found = found || targets.contains(target); });
    return found;
  }

  tiers::Scope scope;
  std::span<const Key> models;  // The ModelId of its namespace's model, and of its display name.
  uint32_t salt = 0;
};

}  // namespace kvdepot::depot
