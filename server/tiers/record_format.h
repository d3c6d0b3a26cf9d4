// What the formats of all tiers share. docs/formats.md promises all of it to users.

#pragma once

#include <absl/functional/function_ref.h>

#include <array>
#include <bit>
#include <memory>
#include <optional>
#include <span>

#include "server/tiers/tier.h"

struct XXH3_state_s;

namespace kvdepot::tiers {

static_assert(std::endian::native == std::endian::little);

// The bytes of a structure that is stored as it lies in memory.
template <typename T>
  requires std::has_unique_object_representations_v<T>
std::span<const std::byte> StoredForm(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

struct RecordHeader {
  static RecordHeader Of(const Record& record);

  // Whether this version can read the record.
  bool IsKnown() const;
  // What a tier files the record under. It covers all that a reader knows beforehand.
  Key Id() const;

  bool is_encrypted() const { return version == 2; }

  bool operator==(const RecordHeader&) const = default;

  std::array<char, 4> magic = {'K', 'V', 'D', 'R'};
  uint16_t version = 1;  // 2 if its bytes are encrypted, and its key is disguised.
  uint16_t codec = 0;    // 0 for the object's bytes as they are, and 1 for frames of bfloat16.
  Generation generation = 0;
  Scope scope;
  Key space{};
  Key key{};
  uint64_t object_bytes = 0;
  uint64_t stored_bytes = 0;
};
static_assert(sizeof(RecordHeader) == 96);

// XXH3, with 64 bits.
uint64_t ChecksumOf(std::span<const std::byte> bytes);

// The same, over a record's header and then its bytes as they come.
class RecordChecksum {
 public:
  RecordChecksum();

  void Start(const Record& record);
  void Add(std::span<const std::byte> bytes);
  uint64_t Finish() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

// Both are about the bytes of the record's memory from `offset` on.
void CopyFromRecord(const Record& record, uint64_t offset, std::span<std::byte> target);
void CopyToRecord(const Record& record, uint64_t offset, std::span<const std::byte> source);

// A purge gives what it covers a new random token. A scope's generation follows from the three
// tokens that cover it, so no lost token can bring an old generation back.
inline constexpr std::array kBreadths = {Breadth::kEverything, Breadth::kTenant,
                                         Breadth::kNamespace};
Key TokenId(Breadth breadth, const Scope& scope);
// A new token that carries a number. A disk numbers its purges, and a cluster gives 0 to a token
// that only replaces a missing one.
Key NumberedToken(uint64_t serial);
// Unset for a token that is all random.
std::optional<uint64_t> SerialOf(const Key& token);
Generation GenerationFrom(const Scope& scope, absl::FunctionRef<Key(const Key& id)> token_of);
Lineage LineageFrom(const Scope& scope, absl::FunctionRef<Key(const Key& id)> token_of);

}  // namespace kvdepot::tiers
