// Shorthand for the tests of both tiers.

#pragma once

#include "bench/tiers/record_set.h"
#include "bench/tiers/tools.h"
#include "tests/support/checks.h"

namespace kvdepot::bench {

void PrintTo(const Tally& tally, std::ostream* out);

}  // namespace kvdepot::bench

namespace kvdepot::tiers {

void PrintTo(const Finding& finding, std::ostream* out);

}  // namespace kvdepot::tiers

namespace kvdepot::test::stores {

using bench::RecordSet;
using bench::ScratchFolder;
using bench::Tally;
using tiers::Breadth;
using tiers::Finding;
using tiers::Record;
using tiers::Scope;
using tiers::Tier;
using tiers::WriteMode;
using Records = std::vector<Record>;

inline constexpr Scope kScope = {.tenant = {1}, .name_space = {1}};
inline constexpr Scope kOtherNamespace = {.tenant = {1}, .name_space = {2}};
inline constexpr Scope kOtherTenant = {.tenant = {2}, .name_space = {1}};

// No promise, only a guard against hanging.
inline absl::Time Soon() { return absl::Now() + absl::Minutes(1); }

tiers::Generation GenerationOf(Tier& tier, const Scope& scope = kScope);

// Under the scope's present generation, with keys that count up from `first`.
Records Numbered(Tier& tier, uint64_t first, size_t count, uint64_t bytes,
                 const Scope& scope = kScope);

// Writes the records' right bytes.
Tally Put(Tier& tier, const Records& records, WriteMode mode = WriteMode::kBehind);

// Both give a character for each record: 1 for a hit and 0 for a miss. Get reads into poisoned
// memory, and gives X for a hit with wrong bytes.
std::string Has(Tier& tier, const Records& records);
std::string Get(Tier& tier, const Records& records, absl::Time deadline = Soon());

inline std::string Hits(size_t count) { return std::string(count, '1'); }
inline std::string Misses(size_t count) { return std::string(count, '0'); }

std::string ReadWhole(const std::filesystem::path& file);
void Overwrite(const std::filesystem::path& file, uint64_t offset, const std::string& bytes);

// A number of this process, from a file such as /proc/self/status.
uint64_t ProcessFigure(const std::string& file, const std::string& name);

MATCHER_P2(Finds, level, text, "") {
  return arg.level == level && arg.text.find(text) != std::string::npos;
}

}  // namespace kvdepot::test::stores
