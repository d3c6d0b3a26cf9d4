#include "tests/tiers/tier_test.h"

#include <fstream>
#include <sstream>

namespace kvdepot::bench {

void PrintTo(const Tally& tally, std::ostream* out) {
  *out << tally.written << " written, " << tally.present << " present, " << tally.dropped
       << " dropped, " << tally.failed << " failed";
}

}  // namespace kvdepot::bench

namespace kvdepot::tiers {

void PrintTo(const Finding& finding, std::ostream* out) {
  *out << "level " << finding.level << ": " << finding.text;
}

}  // namespace kvdepot::tiers

namespace kvdepot::test::stores {

tiers::Generation GenerationOf(Tier& tier, const Scope& scope) {
  return Must(tier.GenerationsOf({&scope, 1}, Soon())).at(0);
}

Records Numbered(Tier& tier, uint64_t first, size_t count, uint64_t bytes, const Scope& scope) {
  return bench::NumberedRecords(scope, GenerationOf(tier, scope), first, std::vector(count, bytes));
}

Tally Put(Tier& tier, const Records& records, WriteMode mode) {
  return Tally::Of(tier.Write(RecordSet(records).Fill().records(), mode, Soon()));
}

std::string Has(Tier& tier, const Records& records) {
  std::string marks;
  for (const bool found : tier.Contains(records, Soon())) marks += found ? '1' : '0';
  return marks;
}

std::string Get(Tier& tier, const Records& records, absl::Time deadline) {
  RecordSet set(records);
  std::string marks;
  for (const bool found : tier.Read(set.Fill(/*variant=*/1).records(), deadline)) {
    marks += !found ? '0' : set.IsExact(marks.size()) ? '1' : 'X';
  }
  EXPECT_TRUE(set.AreGapsUntouched());
  return marks;
}

std::string ReadWhole(const std::filesystem::path& file) {
  std::ostringstream bytes;
  bytes << std::ifstream(file, std::ios::binary).rdbuf();
  return bytes.str();
}

void Overwrite(const std::filesystem::path& file, uint64_t offset, const std::string& bytes) {
  std::fstream stream(file, std::ios::binary | std::ios::in | std::ios::out);
  ASSERT_TRUE(stream.seekp(offset) << bytes << std::flush);
}

uint64_t ProcessFigure(const std::string& file, const std::string& name) {
  const std::string text = "\n" + ReadWhole(file);
  const size_t line = text.find("\n" + name + ":");
  if (line == std::string::npos) throw std::runtime_error(file + " has no " + name);
  return std::stoull(text.substr(line + name.size() + 2));
}

}  // namespace kvdepot::test::stores
