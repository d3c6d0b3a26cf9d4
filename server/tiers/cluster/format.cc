#include "server/tiers/cluster/format.h"

#include <fmt/ranges.h>

#include <algorithm>

namespace kvdepot::tiers::cluster {

// Only what stands in braces decides a key's node. So a record's parts are on one node, and the
// loss of any node but one leaves all tokens in place.

std::vector<Part> PartsOf(const std::string& prefix, std::span<const Record> records) {
  std::vector<Part> parts;
  for (size_t i = 0; i < records.size(); ++i) {
    const Key id = RecordHeader::Of(records[i]).Id();
    const std::string stem = fmt::format("{}:1:{{{:02x}}}:", prefix, fmt::join(id, ""));
    for (uint64_t offset = 0; offset < records[i].bytes; offset += kPartBytes) {
      parts.push_back({i, offset, std::min(kPartBytes, records[i].bytes - offset),
                       stem + std::to_string(offset / kPartBytes)});
    }
  }
  return parts;
}

std::string TokenKey(const std::string& prefix, const Key& token_id) {
  return fmt::format("{}:{{tokens}}:{:02x}", prefix, fmt::join(token_id, ""));
}

}  // namespace kvdepot::tiers::cluster
