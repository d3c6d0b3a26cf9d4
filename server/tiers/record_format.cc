#include "server/tiers/record_format.h"

#include <xxhash.h>
#ifdef KVDEPOT_XXH_DISPATCH
#include <xxh_x86dispatch.h>  // Makes the same calls use the CPU's widest vectors.
#endif

#include <cstring>

#include "common/hash.h"

namespace kvdepot::tiers {

RecordHeader RecordHeader::Of(const Record& record) {
  const bool coded = record.decoded_bytes > 0;
  return {.codec = coded ? uint16_t{1} : uint16_t{0},
          .generation = record.generation,
          .scope = record.scope,
          .space = record.space,
          .key = record.key,
          .object_bytes = coded ? record.decoded_bytes : record.bytes,
          .stored_bytes = record.bytes};
}

bool RecordHeader::IsKnown() const {
  return *this ==
         Of({scope, generation, space, key, stored_bytes, nullptr, codec == 0 ? 0 : object_bytes});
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

Generation GenerationFrom(const Scope& scope, absl::FunctionRef<Key(const Key& id)> token_of) {
  Hasher hasher;
  for (const Breadth breadth : kBreadths) hasher.Add(token_of(TokenId(breadth, scope)));
  return std::bit_cast<std::array<Generation, 2>>(hasher.Finish()).front();
}

}  // namespace kvdepot::tiers
