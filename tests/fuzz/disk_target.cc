// The files of a disk tier. The input is a list of changes to a folder that holds some records.
// Seals may be made right again afterwards, so that a wrong field gets past them.

#include <absl/time/clock.h>

#include <fstream>
#include <sstream>

#include "bench/tiers/record_set.h"
#include "bench/tiers/tools.h"
#include "server/tiers/disk/format.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

constexpr std::array kFileEndings = {"manifest", "index",  "tokens", "data.0",
                                     "data.1",   "data.2", "data.3"};
enum TierFile : char { kManifestFile, kIndexFile, kTokensFile, kFirstDataFile };
using TierFiles = std::array<std::optional<std::string>, kFileEndings.size()>;

// A change is a file, its kind, an offset of two bytes, a length, and that many bytes.
enum Change : char { kWriteAndSeal, kWrite, kCopyWithin, kResize, kDelete, kChanges };

constexpr tiers::Scope kKept = {.tenant = {1}, .name_space = {1}};
constexpr tiers::Scope kPurged = {.tenant = {1}, .name_space = {2}};

absl::Time InAWhile() { return absl::Now() + absl::Seconds(20); }

// Plain and coded ones, of which the last crosses from one data file into the next.
std::vector<tiers::Record> RecordsIn(tiers::Tier& tier, const tiers::Scope& scope, uint64_t first) {
  const tiers::Generation generation = Must(tier.GenerationsOf({&scope, 1}, InAWhile())).front();
  auto records = bench::NumberedRecords(scope, generation, first, {1, 800, 4096, 9000});
  records[1].decoded_bytes = 1024;
  return records;
}

void WriteAll(tiers::Tier& tier, const std::vector<tiers::Record>& records) {
  const auto tally = bench::Tally::Of(tier.Write(bench::RecordSet(records).Fill().records(),
                                                 tiers::WriteMode::kBehind, InAWhile()));
  KVD_REQUIRE(tally.failed == 0);
}

// Returns the number of hits. Each must be exact, and no read may stray from its record.
size_t ReadAll(tiers::Tier& tier, const std::vector<tiers::Record>& records) {
  bench::RecordSet set(records);
  const std::vector<bool> found = tier.Read(set.records(), InAWhile());
  for (size_t i = 0; i < found.size(); ++i) KVD_REQUIRE(!found[i] || set.IsExact(i));
  KVD_REQUIRE(set.AreGapsUntouched());
  return std::ranges::count(found, true);
}

struct TierFolder {
  TierFolder() {
    const auto tier = Must(tiers::OpenDisk(options));
    WriteAll(*tier, RecordsIn(*tier, kPurged, 0));
    KVD_REQUIRE(tier->Purge(tiers::Breadth::kNamespace, kPurged, InAWhile()));
    WriteAll(*tier, RecordsIn(*tier, kKept, 0));
    for (size_t i = 0; i < files.size(); ++i) {
      files[i] = (std::ostringstream() << std::ifstream(PathOf(i)).rdbuf()).str();
    }
  }

  std::filesystem::path PathOf(size_t file) const {
    return scratch.path() / (std::string("kvdepot.") + kFileEndings[file]);
  }

  const bench::ScratchFolder scratch{"/dev/shm"};  // Where a sync takes no time.
  const tiers::DiskOptions options{.path = scratch.path(), .bytes = 160 * kKiB};
  TierFiles files;
};

void Seal(std::string& file, size_t which) {
  const size_t unit = which == kIndexFile ? sizeof(tiers::disk::IndexEntry) : file.size();
  for (size_t at = 0; unit >= sizeof(uint64_t) && at + unit <= file.size(); at += unit) {
    const auto sealed = std::as_bytes(std::span(file)).subspan(at, unit - sizeof(uint64_t));
    const uint64_t seal = tiers::ChecksumOf(sealed);
    std::memcpy(&file[at + sealed.size()], &seal, sizeof seal);
  }
}

// Returns whether the tokens were forged, which can undo a purge.
bool ApplyChange(std::string_view& input, TierFiles& files) {
  const size_t which = TakeByte(input) % files.size();
  const int change = TakeByte(input) % kChanges;
  size_t offset = TakeByte(input);
  offset += TakeByte(input) * 256;
  const uint8_t length = TakeByte(input);
  if (change == kDelete) files[which].reset();
  if (!files[which] || files[which]->empty()) return false;
  std::string& file = *files[which];
  if (change == kResize) {
    file.resize(offset);
    return false;
  }
  offset %= file.size();
  const std::string bytes = change == kCopyWithin ? file.substr(length * 128 % file.size(), 128)
                                                  : std::string(TakeBytes(input, length % 33));
  bytes.copy(&file[offset], file.size() - offset);
  if (change == kWriteAndSeal && which < kFirstDataFile) Seal(file, which);
  return change == kWriteAndSeal && which == kTokensFile;
}

bool RunDisk(std::string_view input) {
  static const TierFolder kFolder;
  TierFiles files = kFolder.files;
  bool forged = false;
  for (int i = 0; i < 16 && !input.empty(); ++i) forged |= ApplyChange(input, files);
  std::filesystem::remove_all(kFolder.scratch.path());
  std::filesystem::create_directory(kFolder.scratch.path());
  for (size_t i = 0; i < files.size(); ++i) {
    if (files[i]) std::ofstream(kFolder.PathOf(i)) << *files[i];
  }

  const auto opened = tiers::OpenDisk(kFolder.options);
  if (absl::IsFailedPrecondition(opened.status())) return false;  // Another's, or a later format.
  KVD_REQUIRE(opened.status());
  tiers::Tier& tier = **opened;
  uint64_t taken = 0;
  for (const auto& file : std::filesystem::directory_iterator(kFolder.scratch.path())) {
    if (file.path() != kFolder.PathOf(kManifestFile) &&
        file.path() != kFolder.PathOf(kTokensFile)) {
      taken += file.file_size();
    }
  }
  KVD_REQUIRE(taken <= kFolder.options.bytes);
  const size_t hits = ReadAll(tier, RecordsIn(tier, kKept, 0));
  KVD_REQUIRE(ReadAll(tier, RecordsIn(tier, kPurged, 0)) == 0 || forged);

  // Whatever it has found, the tier goes on working.
  const std::vector<tiers::Record> fresh = RecordsIn(tier, kKept, 100);
  WriteAll(tier, fresh);
  const size_t fresh_hits = ReadAll(tier, fresh);
  KVD_REQUIRE(fresh_hits == fresh.size() || files[kManifestFile] != kFolder.files[kManifestFile]);
  return hits > 0;
}

std::vector<std::string> DiskSeeds() {
  // The kept records have the index entries 4 to 7, from byte 512 on.
  return {
      {kFirstDataFile + 1, kWrite, 0, 0, 1, 'x'},      {kManifestFile, kWriteAndSeal, 40, 0, 1, 1},
      {kTokensFile, kWriteAndSeal, 64, 0, 1, 'x'},     {kIndexFile, kWriteAndSeal, 96, 2, 2, 0, 16},
      {kIndexFile, kWriteAndSeal, '\xD8', 2, 1, 1},    {kIndexFile, kCopyWithin, 0, 4, 5},
      {kIndexFile, kWriteAndSeal, '\xD8', 2, 2, 0, 16}};
}

}  // namespace

Target DiskTarget() { return {"disk", RunDisk, DiskSeeds}; }

}  // namespace kvdepot::fuzz
