#include "server/tiers/disk/tokens.h"

#include <cstring>

#include "common/hash.h"

namespace kvdepot::tiers::disk {

std::optional<Tokens> Tokens::Decode(std::span<const std::byte> bytes) {
  uint64_t seal = 0;
  if (bytes.size() % sizeof(TokenEntry) != sizeof seal) return std::nullopt;
  std::memcpy(&seal, bytes.last(sizeof seal).data(), sizeof seal);
  bytes = bytes.first(bytes.size() - sizeof seal);
  if (seal != ChecksumOf(bytes)) return std::nullopt;

  Tokens tokens;
  for (size_t at = 0; at < bytes.size(); at += sizeof(TokenEntry)) {
    TokenEntry entry;
    std::memcpy(&entry, &bytes[at], sizeof entry);
    tokens.by_id_[entry.id] = entry.token;
  }
  return tokens;
}

std::vector<std::byte> Tokens::Encode() const {
  std::vector<std::byte> bytes;
  const auto append = [&bytes](const auto& value) {
    std::ranges::copy(StoredForm(value), std::back_inserter(bytes));
  };
  for (const auto& [id, token] : by_id_) append(TokenEntry{id, token});
  append(ChecksumOf(bytes));
  return bytes;
}

void Tokens::Renew(Breadth breadth, const Scope& scope) {
  if (breadth == Breadth::kEverything) by_id_.clear();
  by_id_[TokenId(breadth, scope)] = RandomKey();
}

Generation Tokens::GenerationOf(const Scope& scope) const {
  return GenerationFrom(scope, [this](const Key& id) {
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? Key{} : found->second;
  });
}

}  // namespace kvdepot::tiers::disk
