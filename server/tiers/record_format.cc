#include "server/tiers/record_format.h"

#include <xxhash.h>
#ifdef KVDEPOT_XXH_DISPATCH
#include <xxh_x86dispatch.h>  // Makes the same calls use the CPU's widest vectors.
#endif

#include <cstring>

#include "common/hash.h"
#include "server/tiers/cipher.h"

namespace kvdepot::tiers {
namespace {

struct TokenFields {
  uint32_t RightCheck() const {
    return static_cast<uint32_t>(ChecksumOf(StoredForm(*this).first(offsetof(TokenFields, check))));
  }

  uint64_t number = 0;  // The serial in the low 56 bits; the others are random.
  uint32_t random = 0;
  uint32_t check = 0;
};
constexpr uint64_t kSerialMask = (uint64_t{1} << 56) - 1;

}  // namespace

RecordHeader RecordHeader::Of(const Record& record) {
  const bool coded = record.decoded_bytes > 0;
  const Cipher* const cipher = record.cipher;
  return {.version = cipher != nullptr ? uint16_t{2} : uint16_t{1},
          .codec = coded ? uint16_t{1} : uint16_t{0},
          .generation = record.generation,
          .scope = record.scope,
          .space = record.space,
          .key = cipher != nullptr ? cipher->Disguise(record.key) : record.key,
          .object_bytes = coded ? record.decoded_bytes : record.bytes,
          .stored_bytes = record.bytes};
}

bool RecordHeader::IsKnown() const {
  RecordHeader known =
      Of({scope, generation, space, key, stored_bytes, nullptr, codec == 0 ? 0 : object_bytes});
  if (is_encrypted()) known.version = version;
  return *this == known;
}

Key RecordHeader::Id() const {
  thread_local Hasher hasher;
  return hasher.Add(StoredForm(*this).first(offsetof(RecordHeader, stored_bytes))).Finish();
}

uint64_t ChecksumOf(std::span<const std::byte> bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

RecordChecksum::RecordChecksum()
    : state_(XXH3_createState(), [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  if (!state_) throw std::bad_alloc();
}

void RecordChecksum::Start(const Record& record) {
  XXH3_64bits_reset(state_.get());
  Add(StoredForm(RecordHeader::Of(record)));
}

void RecordChecksum::Add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
}

uint64_t RecordChecksum::Finish() const { return XXH3_64bits_digest(state_.get()); }

void CopyFromRecord(const Record& record, uint64_t offset, std::span<std::byte> target) {
  record.memory->ForEachExtent(offset, target.size(), [&](memory::Extent extent) {
    std::memcpy(target.data(), extent.data(), extent.size());
    target = target.subspan(extent.size());
  });
}

void CopyToRecord(const Record& record, uint64_t offset, std::span<const std::byte> source) {
  record.memory->ForEachExtent(offset, source.size(), [&](memory::Extent extent) {
    std::memcpy(extent.data(), source.data(), extent.size());
    source = source.subspan(extent.size());
  });
}

Key TokenId(Breadth breadth, const Scope& scope) {
  thread_local Hasher hasher;
  hasher.Add(static_cast<uint64_t>(breadth));
  if (breadth >= Breadth::kTenant) hasher.Add(scope.tenant);
  if (breadth >= Breadth::kNamespace) hasher.Add(scope.name_space);
  return hasher.Finish();
}

Key NumberedToken(uint64_t serial) {
  auto fields = std::bit_cast<TokenFields>(RandomKey());
  fields.number = (fields.number & ~kSerialMask) | (serial & kSerialMask);
  fields.check = fields.RightCheck();
  return std::bit_cast<Key>(fields);
}

std::optional<uint64_t> SerialOf(const Key& token) {
  const auto fields = std::bit_cast<TokenFields>(token);
  if (fields.check != fields.RightCheck()) return std::nullopt;
  return fields.number & kSerialMask;
}

Generation GenerationFrom(const Scope& scope, absl::FunctionRef<Key(const Key& id)> token_of) {
  Hasher hasher;
  for (const Breadth breadth : kBreadths) hasher.Add(token_of(TokenId(breadth, scope)));
  return std::bit_cast<std::array<Generation, 2>>(hasher.Finish()).front();
}

Lineage LineageFrom(const Scope& scope, absl::FunctionRef<Key(const Key& id)> token_of) {
  Lineage lineage{GenerationFrom(scope, token_of)};
  for (size_t i = 0; i < kBreadths.size(); ++i) {
    lineage.tokens[i] = token_of(TokenId(kBreadths[i], scope));
  }
  return lineage;
}

}  // namespace kvdepot::tiers
