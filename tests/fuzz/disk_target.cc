// The files of a disk tier. The input is a list of changes to a folder that holds some records,
// or to one that a killed daemon had begun to shrink. Seals may be made right again afterwards, so
// that a wrong field gets past them.

#include <absl/time/clock.h>

#include <fstream>
#include <sstream>

#include "bench/tiers/record_set.h"
#include "bench/tiers/tools.h"
#include "server/tiers/disk/format.h"
#include "server/tiers/disk/resize.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

constexpr std::array kFileEndings = {"manifest", "index",  "tokens", "resize",
                                     "data.0",   "data.1", "data.2", "data.3"};
enum TierFile : char { kManifestFile, kIndexFile, kTokensFile, kJournalFile, kFirstDataFile };
using TierFiles = std::array<std::optional<std::string>, kFileEndings.size()>;

// A change is a file, its kind, an offset of two bytes, a length, and that many bytes.
enum Change : char { kWriteAndSeal, kWrite, kCopyWithin, kResize, kDelete, kChanges };

constexpr tiers::Scope kKept = {.tenant = {1}, .name_space = {1}};
constexpr tiers::Scope kPurged = {.tenant = {1}, .name_space = {2}};

constexpr uint64_t kFolderBytes = 160 * kKiB;

absl::Time InAWhile() { return absl::Now() + absl::Seconds(20); }

// Plain and coded ones, of which the last crosses from one data file into the next.
const std::vector<size_t> kRecordBytes = {1, 800, 4096, 9000};

std::vector<tiers::Record> RecordsIn(tiers::Tier& tier, const tiers::Scope& scope, uint64_t first) {
  const tiers::Generation generation = Must(tier.GenerationsOf({&scope, 1}, InAWhile())).front();
  auto records = bench::NumberedRecords(scope, generation, first, kRecordBytes);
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
  explicit TierFolder(uint64_t new_bytes = 0) {
    auto tier = Must(tiers::OpenDisk(options));
    WriteAll(*tier, RecordsIn(*tier, kPurged, 0));
    KVD_REQUIRE(tier->Purge(tiers::Breadth::kNamespace, kPurged, InAWhile()));
    WriteAll(*tier, RecordsIn(*tier, kKept, 0));
    tier.reset();
    if (new_bytes > 0) {
      KVD_REQUIRE(tiers::disk::PlanResize(*Must(tiers::disk::Folder::Open(options)),
                                          Must(tiers::disk::Manifest::For(new_bytes))));
      options.bytes = new_bytes;
    }
    for (size_t i = 0; i < files.size(); ++i) {
      if (!std::filesystem::exists(PathOf(i))) continue;
      files[i] = (std::ostringstream() << std::ifstream(PathOf(i)).rdbuf()).str();
    }
  }

  std::filesystem::path PathOf(size_t file) const {
    return scratch.path() / (std::string("kvdepot.") + kFileEndings[file]);
  }

  const bench::ScratchFolder scratch{"/dev/shm"};  // Where a sync takes no time.
  tiers::DiskOptions options{.path = scratch.path(), .bytes = kFolderBytes};
  TierFiles files;
};

void SealRange(std::string& file, size_t at, size_t bytes) {
  if (bytes < sizeof(uint64_t) || at + bytes > file.size()) return;
  const auto sealed = std::as_bytes(std::span(file)).subspan(at, bytes - sizeof(uint64_t));
  const uint64_t seal = tiers::ChecksumOf(sealed);
  std::memcpy(&file[at + sealed.size()], &seal, sizeof seal);
}

void Seal(std::string& file, size_t which) {
  using tiers::disk::IndexEntry, tiers::disk::ResizeEntry, tiers::disk::ResizeHeader;
  for (size_t at = 0; which == kIndexFile && at < file.size(); at += sizeof(IndexEntry)) {
    SealRange(file, at, sizeof(IndexEntry));
  }
  for (size_t i = 0; which == kJournalFile && i < kRecordBytes.size(); ++i) {
    SealRange(file, sizeof(ResizeHeader) + i * sizeof(ResizeEntry), sizeof(IndexEntry));
  }
  if (which != kIndexFile) SealRange(file, 0, file.size());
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

// Returns the number of hits.
size_t ChangeAndOpen(const TierFolder& folder, std::string_view input) {
  TierFiles files = folder.files;
  bool forged = false;
  for (int i = 0; i < 16 && !input.empty(); ++i) forged |= ApplyChange(input, files);
  std::filesystem::remove_all(folder.scratch.path());
  std::filesystem::create_directory(folder.scratch.path());
  for (size_t i = 0; i < files.size(); ++i) {
    if (files[i]) std::ofstream(folder.PathOf(i)) << *files[i];
  }

  const auto opened = tiers::OpenDisk(folder.options);
  if (absl::IsFailedPrecondition(opened.status())) return 0;  // Another's, or a later format.
  KVD_REQUIRE(opened.status());
  tiers::Tier& tier = **opened;
  uint64_t taken = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder.scratch.path())) {
    if (file.path() != folder.PathOf(kManifestFile) && file.path() != folder.PathOf(kTokensFile)) {
      taken += file.file_size();
    }
  }
  KVD_REQUIRE(taken <= folder.options.bytes);
  const size_t hits = ReadAll(tier, RecordsIn(tier, kKept, 0));
  KVD_REQUIRE(ReadAll(tier, RecordsIn(tier, kPurged, 0)) == 0 || forged);

  // Whatever it has found, the tier goes on working.
  const std::vector<tiers::Record> fresh = RecordsIn(tier, kKept, 100);
  WriteAll(tier, fresh);
  const size_t fresh_hits = ReadAll(tier, fresh);
  KVD_REQUIRE(fresh_hits == fresh.size() || files[kManifestFile] != folder.files[kManifestFile]);
  return hits;
}

bool RunDisk(std::string_view input) {
  static const TierFolder kFolder;
  return ChangeAndOpen(kFolder, input) > 0;
}

bool RunResize(std::string_view input) {
  static const TierFolder kFolder(128 * kKiB);
  const size_t hits = ChangeAndOpen(kFolder, input);
  KVD_REQUIRE(!input.empty() || hits == kRecordBytes.size());
  return hits > 0;
}

std::vector<std::string> ResizeSeeds() {
  // The old size of a data file, the count of entries, and the first one's size, place and source.
  std::vector<std::string> seeds = {"", {kJournalFile, kWrite, 0, 0, 1, 'x'}};
  for (const char offset : {'\x41', '\x48', '\xA0', '\xB1', '\xD1'}) {
    seeds.push_back({kJournalFile, kWriteAndSeal, offset, 0, 1, 3});
  }
  // Each entry in turn has a source that begins at the last byte of an old data file.
  for (size_t i = 0; i < kRecordBytes.size(); ++i) {
    using tiers::disk::ResizeEntry, tiers::disk::ResizeHeader;
    const size_t at = sizeof(ResizeHeader) + (i + 1) * sizeof(ResizeEntry) - sizeof(uint64_t);
    const uint64_t source = Must(tiers::disk::Manifest::For(kFolderBytes)).data_file_bytes - 1;
    seeds.push_back({kJournalFile, kWriteAndSeal, static_cast<char>(at % 256),
                     static_cast<char>(at / 256), sizeof source});
    seeds.back().append(reinterpret_cast<const char*>(&source), sizeof source);
  }
  return seeds;
}

std::vector<std::string> DiskSeeds() {
  // The kept records have the index entries 4 to 7, from byte 512 on.
  return {{kFirstDataFile + 1, kWrite, 0, 0, 1, 'x'},
          {kManifestFile, kWriteAndSeal, 40, 0, 1, 1},
          {kTokensFile, kWriteAndSeal, 64, 0, 1, 'x'},
          {kIndexFile, kWriteAndSeal, 96, 2, 2, 0, 16},
          {kIndexFile, kWriteAndSeal, '\xD8', 2, 1, 1},
          {kIndexFile, kCopyWithin, 0, 4, 5},
          {kIndexFile, kWriteAndSeal, '\xD8', 2, 2, 0, 16},
          {kIndexFile, kWriteAndSeal, '\xD0', 3, 10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}};
}

}  // namespace

Target DiskTarget() { return {"disk", RunDisk, DiskSeeds}; }
Target ResizeTarget() { return {"resize", RunResize, ResizeSeeds}; }

}  // namespace kvdepot::fuzz
