#include "server/tiers/disk/tokens.h"

#include <absl/time/clock.h>

#include <cstring>

#include "common/hash.h"
#include "common/status.h"
#include "server/tiers/disk/files.h"

namespace kvdepot::tiers::disk {
namespace {

Key IdOfEverything() { return TokenId(Breadth::kEverything, {}); }

}  // namespace

Tokens::Tokens() : by_id_{{IdOfEverything(), RandomKey()}} {}

absl::StatusOr<std::optional<Tokens>> Tokens::Read(const std::filesystem::path& file) {
  const auto contents = ReadFile(file, (Manifest::kMostTokens + 1) * sizeof(TokenEntry));
  if (absl::IsNotFound(contents.status())) return std::nullopt;
  KVD_RETURN_IF_ERROR(contents.status());
  std::span<const std::byte> bytes = *contents;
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

bool Tokens::Lacks(const NumberedPurge& purge) const {
  return std::ranges::none_of(std::array{purge.token_id, IdOfEverything()}, [&](const Key& id) {
    const auto found = by_id_.find(id);
    return found != by_id_.end() && SerialOf(found->second) >= purge.serial;
  });
}

bool Tokens::Apply(const NumberedPurge& purge, size_t most_tokens) {
  by_id_[purge.token_id] = NumberedToken(purge.serial);
  if (purge.token_id != IdOfEverything() && by_id_.size() <= most_tokens) return false;
  // Dropping any one token would undo a purge.
  by_id_ = {{IdOfEverything(), NumberedToken(purge.serial)}};
  return true;
}

std::vector<NumberedPurge> Tokens::purges() const {
  std::vector<NumberedPurge> purges;
  for (const auto& [id, token] : by_id_) {
    if (const std::optional<uint64_t> serial = SerialOf(token)) purges.push_back({*serial, id});
  }
  return purges;
}

uint64_t Tokens::NextSerial() const {
  // The time orders the purges of folders that were not open together.
  uint64_t serial = absl::ToUnixMicros(absl::Now());
  for (const NumberedPurge& purge : purges()) serial = std::max(serial, purge.serial + 1);
  return serial;
}

Generation Tokens::GenerationOf(const Scope& scope) const {
  return GenerationFrom(scope, [this](const Key& id) {
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? Key{} : found->second;
  });
}

}  // namespace kvdepot::tiers::disk
