#include "bench/tiers/record_set.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "client/harness/noise.h"

namespace kvdepot::bench {
namespace {

constexpr uint64_t kUnit = memory::Allocator::kAlignment;

uint64_t WholeUnits(uint64_t bytes) { return (bytes + kUnit - 1) / kUnit * kUnit; }

std::vector<std::byte> BytesOf(const tiers::Record& record, uint64_t variant) {
  uint64_t seed = harness::Mix(harness::Mix(record.generation + variant) + record.bytes);
  for (const Key& key : {record.scope.tenant, record.scope.name_space, record.space, record.key}) {
    for (const uint8_t byte : key) seed = harness::Mix(seed + byte + 1);
  }
  std::vector<std::byte> bytes(record.bytes);
  harness::FillWithNoise(bytes, seed);
  return bytes;
}

}  // namespace

std::vector<tiers::Record> NumberedRecords(const tiers::Scope& scope, tiers::Generation generation,
                                           uint64_t first, const std::vector<uint64_t>& sizes) {
  std::vector<tiers::Record> records;
  for (const uint64_t bytes : sizes) {
    records.push_back({.scope = scope, .generation = generation, .space = {7}, .bytes = bytes});
    std::memcpy(records.back().key.data(), &first, sizeof first);
    ++first;
  }
  return records;
}

Tally Tally::Of(const std::vector<tiers::Outcome>& outcomes) {
  const auto count = [&](tiers::Outcome outcome) -> size_t {
    return std::ranges::count(outcomes, outcome);
  };
  Tally tally{.written = count(tiers::Outcome::kWritten),
              .present = count(tiers::Outcome::kPresent),
              .failed = count(tiers::Outcome::kFailed)};
  tally.dropped = outcomes.size() - tally.written - tally.present - tally.failed;
  return tally;
}

RecordSet::RecordSet(std::vector<tiers::Record> records, uint64_t extent_bytes)
    : records_(std::move(records)) {
  uint64_t bytes = kUnit;
  for (const tiers::Record& record : records_) bytes += WholeUnits(record.bytes);
  if (extent_bytes == 0) extent_bytes = bytes;
  // Half as much again lets the allocator use even the shortest holes.
  const uint64_t segments = extent_bytes == bytes ? 1 : (bytes + bytes / 2) / extent_bytes + 1;
  const uint64_t pitch = extent_bytes + kUnit;
  void* const start =
      mmap(nullptr, segments * pitch, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {static_cast<std::byte*>(start), segments * pitch};
  (void)madvise(start, mapping_.size(), MADV_HUGEPAGE);  // As the host pool does.
  for (uint64_t i = 0; i < segments; ++i) {
    allocator_.AddSegment(mapping_.subspan(i * pitch, extent_bytes), memory::kAnyNode);
    gaps_.push_back(mapping_.subspan(i * pitch + extent_bytes, kUnit));
  }

  allocations_.reserve(records_.size());
  for (tiers::Record& record : records_) {
    allocations_.push_back(allocator_.Allocate(record.bytes, memory::kAnyNode).value());
    record.memory = &allocations_.back();
    record.memory->ForEachExtent(record.bytes, WholeUnits(record.bytes) - record.bytes,
                                 [&](memory::Extent padding) { gaps_.push_back(padding); });
  }
}

RecordSet::~RecordSet() { munmap(mapping_.data(), mapping_.size()); }

RecordSet& RecordSet::Fill(uint64_t variant) {
  for (const tiers::Record& record : records_) {
    const std::vector<std::byte> bytes = BytesOf(record, variant);
    size_t at = 0;
    record.memory->ForEachExtent(0, record.bytes, [&](memory::Extent extent) {
      std::memcpy(extent.data(), &bytes[at], extent.size());
      at += extent.size();
    });
  }
  return *this;
}

bool RecordSet::IsExact(size_t record, uint64_t variant) const {
  const std::vector<std::byte> bytes = BytesOf(records_[record], variant);
  size_t at = 0;
  bool exact = true;
  records_[record].memory->ForEachExtent(0, bytes.size(), [&](memory::Extent extent) {
    exact = exact && std::memcmp(extent.data(), &bytes[at], extent.size()) == 0;
    at += extent.size();
  });
  return exact && at == bytes.size();
}

bool RecordSet::AreGapsUntouched() const {
  return std::ranges::all_of(gaps_, [](memory::Extent gap) {
    return std::ranges::count(gap, std::byte{0}) == std::ssize(gap);
  });
}

}  // namespace kvdepot::bench
