// The keys and values of a cluster tier. docs/formats.md promises their bytes to users.
//
// A record is stored in parts, each under its own key, since a server stalls on a huge value.

#pragma once

#include <string>

#include "common/limits.h"
#include "server/tiers/record_format.h"

namespace kvdepot::tiers::cluster {

// With its header and the server's own, a part just fits one of the server's allocation sizes.
inline constexpr uint64_t kPartBytes = kMiB - 512;

struct PartHeader {
  RecordHeader record;
  uint64_t offset = 0;    // Of this part in the record.
  uint64_t checksum = 0;  // Of the record's header and all its bytes, so that parts cannot mix.
  std::array<uint64_t, 2> spare{};
};
static_assert(sizeof(PartHeader) == 128);

struct Part {
  size_t record = 0;  // In its batch.
  uint64_t offset = 0;
  uint64_t bytes = 0;
  std::string key;
};

// Those of each record in turn.
std::vector<Part> PartsOf(const std::string& prefix, std::span<const Record> records);

std::string TokenKey(const std::string& prefix, const Key& token_id);

}  // namespace kvdepot::tiers::cluster
