// What a daemon finds in the folder of a surviving pool: the catalog's records, and the notes.

#include <fcntl.h>
#include <fmt/format.h>

#include <fstream>

#include "bench/tiers/tools.h"
#include "common/hash.h"
#include "server/cache/labels.h"
#include "server/depot/depot.h"
#include "tests/fuzz/target.h"

namespace kvdepot::fuzz {
namespace {

using memory::Catalog;

constexpr uint64_t kSegmentBytes = 2 * kMiB;
constexpr std::array kNoteNames = {"purges", "namespaces", "quotas", "pins"};

// A record is a count of places, the places, the length of its label in two bytes, and the label.
std::string RecordInput(std::span<const Catalog::Place> places, std::string_view label) {
  std::string input(1, static_cast<char>(places.size()));
  if (!places.empty()) {
    input.append(reinterpret_cast<const char*>(places.data()), places.size_bytes());
  }
  input += {static_cast<char>(label.size() % 256), static_cast<char>(label.size() / 256)};
  return input.append(label);
}

std::string SoundRecords() {
  const cache::Space space{.id = {1},
                           .object_bytes = 1024,
                           .coded_bytes = 768,
                           .tenant = "default",
                           .name_space = {2},
                           .description = std::make_shared<Namespace>(Namespace{"model", "1"})};
  const std::array<Catalog::Place, 4> places = {{{0, 0, 4}, {0, 8, 1}, {0, 16, 2}, {0, 32, 4}}};
  const cache::ObjectLabel head{.serial = 1, .key = {1}};
  const cache::ObjectLabel coded{.serial = 1, .key = {2}, .parent = {1}, .position = 1, .coded = 1};
  return RecordInput({}, cache::SpaceLabel{1, space}.Encode()) +
         RecordInput(std::span(places).first(1), head.Encode()) +
         RecordInput(std::span(places).subspan(1, 2), coded.Encode()) +
         RecordInput(std::span(places).last(1), "");
}

// The catalog seals whatever it is given, so a wrong field gets past its checksums.
void WritePool(const std::filesystem::path& folder, std::string_view input) {
  std::ofstream(folder / "kvdepot.segment.0").close();
  resize_file(folder / "kvdepot.segment.0", kSegmentBytes);
  const auto catalog = Must(Catalog::Create(
      UniqueFd(open((folder / "kvdepot.catalog").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600))));
  while (!input.empty()) {
    Catalog::Places places(TakeByte(input) % 4);
    for (Catalog::Place& place : places) {
      TakeBytes(input, sizeof place).copy(reinterpret_cast<char*>(&place), sizeof place);
    }
    size_t length = TakeByte(input);
    length += TakeByte(input) * 256;
    const std::string_view label = TakeBytes(input, length);
    if (!places.empty() || !label.empty()) catalog->Add(places, label);
  }
}

// The daemon must start, and a purge must give all its memory back. Returns the objects it found.
uint64_t StartAndPurge(const std::filesystem::path& folder) {
  const auto depot = Must(depot::Depot::Create({.host_pool_bytes = kSegmentBytes,
                                                .host_pool_path = folder,
                                                .host_segment_bytes = kSegmentBytes,
                                                .max_objects = 1024}));
  depot->Configure({}, {});
  const depot::Depot::Report found = depot->GetReport();
  KVD_REQUIRE(found.host_pool.used_bytes <= kSegmentBytes);
  KVD_REQUIRE(depot->purger().Purge({}, [](const depot::Milestone&) { return true; }));
  KVD_REQUIRE(depot->GetReport().host_pool.used_bytes == 0);
  depot->Close();
  return found.cache.objects;
}

bool RunPool(std::string_view input) {
  const bench::ScratchFolder folder("/dev/shm");
  WritePool(folder.path(), input);
  return StartAndPurge(folder.path()) == 2;
}

// The first byte picks the note.
bool RunNotes(std::string_view input) {
  const bench::ScratchFolder folder("/dev/shm");
  WritePool(folder.path(), SoundRecords());
  const std::string name = kNoteNames[TakeByte(input) % kNoteNames.size()];
  std::ofstream(folder.path() / ("kvdepot." + name)) << input;
  return StartAndPurge(folder.path()) == 2;
}

std::vector<std::string> NotesSeeds() {
  const auto id = [](int first) { return fmt::format("\"{:02x}{:030}\"", first, 0); };
  const std::array<std::string, kNoteNames.size()> fields = {
      fmt::format(R"([[3, {0}, {1}, 5, 5]], "unerased": [[3, {0}, {1}, 5, 5]])", id(0), id(7)),
      fmt::format(R"({{{}: {{"tenant": "default", "model": "model", "revision": "1", "name": "n",
                            "attached": 1, "in_cluster": 0}}}})",
                  id(2)),
      R"([{"tenant": "default", "tier": "host", "bytes": 1000000, "setting": null}])",
      fmt::format(R"([{{"tenant": "{}", "namespace": {}, "keys": [{}]}}])",
                  HexOf(depot::TenantId("default")), id(2), id(1))};
  std::vector<std::string> seeds;
  seeds.reserve(fields.size());
  for (size_t i = 0; i < fields.size(); ++i) {
    seeds.push_back(fmt::format(R"({}{{"saved": 1, "{}": {}}})", i, kNoteNames[i], fields[i]));
  }
  return seeds;
}

}  // namespace

Target PoolTarget() {
  return {"pool", RunPool, [] { return std::vector{SoundRecords()}; }};
}

Target NotesTarget() { return {"notes", RunNotes, NotesSeeds}; }

}  // namespace kvdepot::fuzz
