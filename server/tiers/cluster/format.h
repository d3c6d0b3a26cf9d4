// The keys on Valkey or Redis. docs/formats.md promises them to users.

#pragma once

#include <string>

#include "common/limits.h"
#include "server/tiers/parts.h"

namespace kvdepot::tiers::cluster {

// With its header and the server's own, a part just fits one of the server's allocation sizes.
inline constexpr uint64_t kPartBytes = kMiB - 512;

// Those of each record in turn.
std::vector<Part> PartsOf(const std::string& prefix, std::span<const Record> records);

std::string TokenKey(const std::string& prefix, const Key& token_id);

}  // namespace kvdepot::tiers::cluster
