// What a cluster or a helper returns for a record. The first byte says whether that is encrypted.

#include <absl/time/clock.h>

#include "bench/tiers/record_set.h"
#include "server/tiers/cipher.h"
#include "server/tiers/helper/packs.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

constexpr uint64_t kRecordBytes = 600;

std::vector<tiers::Record> RecordFor(uint8_t first) {
  static const tiers::Cipher kCipher(std::string(32, 'k'));
  auto records = bench::NumberedRecords({.tenant = {1}, .name_space = {2}}, 3, 0, {kRecordBytes});
  if (first % 2 != 0) records.front().cipher = &kCipher;
  return records;
}

uint64_t RightChecksum(uint8_t first) {
  bench::RecordSet right(RecordFor(first));
  return *tiers::ChecksumOf(right.Fill().records().front(), absl::InfiniteFuture());
}

bool RunValue(std::string_view input) {
  const uint8_t first = TakeByte(input);
  const auto value = std::as_bytes(std::span(input));
  const std::vector<tiers::PartHeader> table = tiers::helper::TableIn(value);
  KVD_REQUIRE(table.size() * sizeof(tiers::PartHeader) <= value.size());

  const bench::RecordSet set(RecordFor(first), 256);
  tiers::Assembly assembly(set.records().front());
  assembly.Add({.bytes = kRecordBytes}, value);
  KVD_REQUIRE(set.AreGapsUntouched());
  if (assembly.state() != tiers::Assembly::State::kWhole) return false;
  // Only a plain record can be forged, and only together with its checksum.
  KVD_REQUIRE(set.IsExact(0) || (first % 2 == 0 && table.front().checksum != RightChecksum(first)));
  return true;
}

std::vector<std::string> ValueSeeds() {
  std::vector<std::string> seeds;
  for (const char first : {'0', '1'}) {
    bench::RecordSet set(RecordFor(first));
    const tiers::Record& record = set.Fill().records().front();
    std::string value(tiers::ValueBytes(record, kRecordBytes), '\0');
    tiers::WriteValue(record, 0, RightChecksum(first), std::as_writable_bytes(std::span(value)));
    seeds.push_back(first + value);
  }
  return seeds;
}

}  // namespace

Target ValueTarget() { return {"value", RunValue, ValueSeeds}; }

}  // namespace kvdepot::fuzz
