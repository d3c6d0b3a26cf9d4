#include "server/tiers/helper/packs.h"

#include <absl/container/flat_hash_set.h>

#include <cstring>
#include <set>

#include "common/status.h"

namespace kvdepot::tiers::helper {
namespace {

using SpaceAndKey = std::pair<Key, Key>;

size_t RecordsInFullPack(const Record& record) {
  return std::clamp<size_t>(2 * kPartBytes / record.bytes, 1, kMostInPack);
}

bool AlwaysStartsPack(const Record& record, const Key& id) {
  return std::bit_cast<std::array<uint64_t, 2>>(id).front() % (2 * RecordsInFullPack(record)) == 0;
}

// The id that a chunk of the same space has in the record's form.
Key IdOfNeighbour(Record record, const Key& key) {
  record.key = key;
  return RecordHeader::Of(record).Id();
}

}  // namespace

std::vector<PartHeader> TableIn(std::span<const std::byte> start) {
  std::vector<PartHeader> table(start.size() / sizeof(PartHeader));
  if (table.empty()) return table;
  std::memcpy(table.data(), start.data(), table.size() * sizeof(PartHeader));
  table.resize(std::clamp<uint64_t>(table.front().pack_records, 1, table.size()));
  return table;
}

std::vector<std::vector<size_t>> PlanPacks(std::span<const Record> records,
                                           std::span<const size_t> chosen) {
  std::vector<std::vector<size_t>> packs;
  absl::flat_hash_map<Key, size_t> ending_in;  // Each pack, by the id of its last record.
  for (const size_t i : chosen) {
    const Record& record = records[i];
    const Key id = RecordHeader::Of(record).Id();
    size_t pack = packs.size();
    if (!record.ancestors.empty() && !AlwaysStartsPack(record, id)) {
      const auto parents = ending_in.extract(IdOfNeighbour(record, record.ancestors.back()));
      if (parents && packs[parents.mapped()].size() < RecordsInFullPack(record)) {
        pack = parents.mapped();
      }
    }
    if (pack == packs.size()) packs.emplace_back();
    packs[pack].push_back(i);
    ending_in[id] = pack;
  }
  return packs;
}

// One call of Find. It reads tables in rounds, each of all that could tell of an open record.
class Packs::Search {
 public:
  Search(Packs& packs, std::span<const Record> records, Memory memory,
         std::span<std::optional<Place>> places)
      : packs_(packs), records_(records), memory_(memory), places_(places) {
    for (size_t i = 0; i < records.size(); ++i) {
      if (records[i].bytes <= kPartBytes) open_.emplace_back(i, RecordHeader::Of(records[i]).Id());
    }
  }

  absl::Status Run(absl::Time deadline) {
    absl::Status status;
    for (NoteFound(); status.ok(); NoteFound()) {
      const std::vector<Key> round = NextRound();
      if (round.empty()) break;
      status = ReadTables(round, deadline);
    }
    return status;
  }

 private:
  SpaceAndKey ChunkOf(size_t i) const { return {records_[i].space, records_[i].key}; }

  void NoteFound() {
    for (const auto& [i, id] : open_) {
      if (const auto seen = seen_.find(id); seen != seen_.end()) {
        places_[i] = seen->second;
      } else if (memory_ == Memory::kTrust) {
        places_[i] = packs_.Recall(id);
      }
      if (places_[i]) settled_[ChunkOf(i)] = true;
    }
    // A chunk of a prompt may be asked for both coded and plain, and one form is enough.
    std::erase_if(open_, [&](const auto& entry) {
      const auto settled = settled_.find(ChunkOf(entry.first));
      return places_[entry.first] || (settled != settled_.end() && settled->second &&
                                      !records_[entry.first].ancestors.empty());
    });
  }

  // Also closes the records that no table can tell of any more.
  std::vector<Key> NextRound() {
    std::set<Key> round;
    absl::flat_hash_set<SpaceAndKey> waiting;
    std::vector<std::pair<size_t, Key>> still_open;
    for (const auto& [i, id] : open_) {
      bool is_open = false;
      for (const Key& pack : Candidates(records_[i], id, waiting, is_open)) {
        if (read_.contains(pack)) continue;
        round.insert(pack);
        is_open = true;
      }
      if (is_open) {
        waiting.insert(ChunkOf(i));
        still_open.emplace_back(i, id);
      } else {
        settled_.try_emplace(ChunkOf(i), false);
        packs_.Forget(id);
      }
    }
    open_ = std::move(still_open);
    return {round.begin(), round.end()};
  }

  // The packs that may hold the record. Sets `waits` if its parent must be found first.
  std::vector<Key> Candidates(const Record& record, const Key& id,
                              const absl::flat_hash_set<SpaceAndKey>& waiting, bool& waits) const {
    const std::optional<Place> last_seen = packs_.Recall(id);
    if (last_seen && !read_.contains(last_seen->pack)) return {last_seen->pack};
    if (record.ancestors.empty() || AlwaysStartsPack(record, id)) return {id};

    const SpaceAndKey parent{record.space, record.ancestors.back()};
    waits = waiting.contains(parent);
    const auto settled = settled_.find(parent);
    // Without its parent a chunk is of no use, and a long miss would cost a request for each.
    if (waits || (settled != settled_.end() && !settled->second)) return {};
    if (const auto parents = packs_.Recall(IdOfNeighbour(record, parent.second))) {
      return {id, parents->pack};
    }
    std::vector<Key> packs = {id};
    const size_t reach = settled != settled_.end()
                             ? 0
                             : std::min(record.ancestors.size(), RecordsInFullPack(record) - 1);
    for (size_t back = 1; back <= reach && !AlwaysStartsPack(record, packs.back()); ++back) {
      packs.push_back(IdOfNeighbour(record, record.ancestors[record.ancestors.size() - back]));
    }
    return packs;
  }

  absl::Status ReadTables(std::span<const Key> round, absl::Time deadline) {
    std::vector<Store::Range> ranges;
    for (const Key& pack : round) {
      ranges.push_back(
          {.key = packs_.store_.KeyOfPart(pack, 0), .bytes = kLongestTable, .is_whole = false});
      read_.insert(pack);
    }
    const auto take = [&](size_t range, std::span<const std::byte> start) {
      const std::vector<PartHeader> table = TableIn(start);
      // The first counts as there whatever the table says, so that a read finds any damage.
      const auto records = static_cast<uint8_t>(std::max<size_t>(table.size(), 1));
      for (uint8_t index = 0; index < records; ++index) {
        const Key id = index == 0 ? round[range] : table[index].record.Id();
        packs_.Remember(id, seen_[id] = {round[range], index, records});
      }
    };
    return packs_.store_.Get(ranges, take, deadline);
  }

  Packs& packs_;
  const std::span<const Record> records_;
  const Memory memory_;
  const std::span<std::optional<Place>> places_;

  std::vector<std::pair<size_t, Key>> open_;        // Records with their ids, in order.
  absl::flat_hash_set<Key> read_;                   // The packs that have been asked for.
  absl::flat_hash_map<Key, Place> seen_;            // What their tables list.
  absl::flat_hash_map<SpaceAndKey, bool> settled_;  // Whether each was found.
};

absl::Status Packs::Find(std::span<const Record> records, Memory memory,
                         std::span<std::optional<Place>> places, absl::Time deadline) {
  return Search(*this, records, memory, places).Run(deadline);
}

void Packs::Remember(const Key& id, const Place& place) {
  const absl::MutexLock lock(&mutex_);
  if (newer_.size() >= kMostRemembered / 2) older_ = std::exchange(newer_, {});
  newer_[id] = place;
}

void Packs::Forget(const Key& id) {
  const absl::MutexLock lock(&mutex_);
  newer_.erase(id);
  older_.erase(id);
}

std::optional<Packs::Place> Packs::Recall(const Key& id) const {
  const absl::MutexLock lock(&mutex_);
  if (const auto found = newer_.find(id); found != newer_.end()) return found->second;
  if (const auto found = older_.find(id); found != older_.end()) return found->second;
  return std::nullopt;
}

}  // namespace kvdepot::tiers::helper
