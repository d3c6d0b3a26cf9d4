#include "server/tiers/helper/records.h"

#include <set>

#include "common/status.h"

namespace kvdepot::tiers::helper {
namespace {

// What goes under one key: one part, or a pack of whole records.
using Contents = std::vector<Part>;

}  // namespace

std::vector<Part> Records::PartsOf(std::span<const Record> records, size_t record) const {
  const Key id = RecordHeader::Of(records[record]).Id();
  std::vector<Part> parts;
  for (uint64_t offset = 0; offset < records[record].bytes; offset += kPartBytes) {
    parts.push_back({record, offset, std::min(kPartBytes, records[record].bytes - offset),
                     store_.KeyOfPart(id, offset / kPartBytes)});
  }
  return parts;
}

absl::Status Records::Locate(std::span<const Record> records, Packs::Memory memory,
                             std::vector<StoredPart>& parts, absl::Time deadline) {
  KVD_ASSIGN_OR_RETURN(const Store::Description description, store_.Describe(deadline));
  std::vector<std::optional<Packs::Place>> places(records.size());
  absl::Status status;
  if (description.wants_packs) status = packs_.Find(records, memory, places, deadline);
  for (size_t i = 0; i < records.size(); ++i) {
    if (const std::optional<Packs::Place>& place = places[i]) {
      parts.push_back({{i, 0, records[i].bytes, store_.KeyOfPart(place->pack, 0)},
                       place->OffsetFor(ValueBytes(records[i], records[i].bytes)),
                       place->records == 1});
    } else if (!description.wants_packs || records[i].bytes > kPartBytes) {
      for (Part& part : PartsOf(records, i)) parts.push_back({std::move(part)});
    }
  }
  return status;
}

absl::Status Records::FindWhole(std::span<const Record> records, std::vector<bool>& found,
                                absl::Time deadline) {
  std::vector<StoredPart> parts;
  absl::Status status = Locate(records, Packs::Memory::kConfirm, parts, deadline);
  std::vector<std::string> keys;
  std::vector<size_t> owners;
  for (StoredPart& part : parts) {
    found[part.record] = IsPacked(records[part.record]);
    if (found[part.record]) continue;
    keys.push_back(std::move(part.key));
    owners.push_back(part.record);
  }
  KVD_ASSIGN_OR_RETURN(const std::vector<bool> exists, store_.Exists(keys, deadline));
  for (const size_t record : owners) found[record] = true;
  for (size_t i = 0; i < owners.size(); ++i) {
    if (!exists[i]) found[owners[i]] = false;
  }
  return status;
}

std::vector<bool> Records::Read(std::span<const Record> records, absl::Time deadline) {
  std::vector<StoredPart> parts;
  Locate(records, Packs::Memory::kTrust, parts, deadline).IgnoreError();

  // Neighbours in a pack come in one range, though the records of other ranks lie between them
  // here.
  std::vector<Store::Range> ranges;
  std::vector<std::vector<const Part*>> parts_in;
  absl::flat_hash_map<std::string, size_t> last_range_of;
  for (const StoredPart& part : parts) {
    size_t& range = last_range_of.try_emplace(part.key, ranges.size()).first->second;
    if (range == ranges.size() || ranges[range].offset + ranges[range].bytes != part.value_offset) {
      range = ranges.size();
      ranges.push_back({part.key, 0, part.value_offset, part.is_alone});
      parts_in.emplace_back();
    }
    ranges[range].bytes += ValueBytes(records[part.record], part.bytes);
    parts_in[range].push_back(&part);
  }
  std::vector<Assembly> assemblies(records.begin(), records.end());
  const auto take = [&](size_t range, std::span<const std::byte> bytes) {
    for (const Part* const part : parts_in[range]) {
      const size_t size = std::min(ValueBytes(records[part->record], part->bytes), bytes.size());
      assemblies[part->record].Add(*part, bytes.first(size));
      bytes = bytes.subspan(size);
    }
  };
  const bool is_complete = store_.Get(ranges, take, deadline).ok();

  std::set<std::string> useless;
  for (const StoredPart& part : parts) {
    const Assembly& assembly = assemblies[part.record];
    if (assembly.is_useless()) useless.insert(part.key);
    if (is_complete && assembly.state() != Assembly::State::kWhole) {
      packs_.Forget(RecordHeader::Of(records[part.record]).Id());
    }
  }
  store_.Delete(std::vector(useless.begin(), useless.end()), deadline).IgnoreError();
  return CountReads(records, assemblies, meter_);
}

std::vector<Outcome> Records::Write(std::span<const Record> records, absl::Time deadline) {
  std::vector outcomes(records.size(), Outcome::kFailed);
  for (int round = 0; round < 4; ++round) {
    std::vector<bool> found(records.size());
    const absl::Status status = FindWhole(records, found, deadline);
    std::vector<size_t> missing;
    for (size_t i = 0; i < records.size(); ++i) {
      if (outcomes[i] != Outcome::kFailed) continue;
      if (found[i]) outcomes[i] = Outcome::kPresent;
      if (!found[i]) missing.push_back(i);
    }
    if (!status.ok() || !WriteMissing(records, missing, outcomes, deadline)) break;
  }
  return outcomes;
}

bool Records::WriteMissing(std::span<const Record> records, std::span<const size_t> missing,
                           std::span<Outcome> outcomes, absl::Time deadline) {
  std::vector<uint64_t> checksums(records.size());
  std::vector<Contents> values;
  std::vector<size_t> to_pack;
  for (const size_t i : missing) {
    const std::optional<uint64_t> checksum = ChecksumOf(records[i], deadline);
    if (!checksum) return false;
    checksums[i] = *checksum;
    if (IsPacked(records[i])) {
      to_pack.push_back(i);
    } else {
      for (const Part& part : PartsOf(records, i)) values.push_back({part});
    }
  }
  for (const std::vector<size_t>& pack : PlanPacks(records, to_pack)) {
    Contents& contents = values.emplace_back();
    for (const size_t i : pack) contents.push_back(PartsOf(records, i).front());
  }

  const auto place_of = [&](const Contents& contents, size_t index) {
    return Packs::Place{RecordHeader::Of(records[contents.front().record]).Id(),
                        static_cast<uint8_t>(index), static_cast<uint8_t>(contents.size())};
  };
  const auto bytes_of = [&](const Part& part) {
    return ValueBytes(records[part.record], part.bytes);
  };
  std::vector<Store::Range> ranges;
  ranges.reserve(values.size());
  for (const Contents& contents : values) {
    ranges.push_back({contents.front().key,
                      place_of(contents, contents.size()).OffsetFor(bytes_of(contents.front()))});
  }
  const auto fill = [&](size_t value, std::span<std::byte> bytes) {
    const Contents& contents = values[value];
    for (size_t i = 0; i < contents.size(); ++i) {
      const Part& part = contents[i];
      const Record& record = records[part.record];
      WriteValue(record, part.offset, checksums[part.record],
                 bytes.subspan(place_of(contents, i).OffsetFor(bytes_of(part)), bytes_of(part)));
      if (contents.size() == 1) return;
      const PartHeader entry{RecordHeader::Of(record), 0, checksums[part.record], record.provenance,
                             contents.size()};
      std::ranges::copy(StoredForm(entry), &bytes[i * sizeof entry]);
    }
  };
  bool has_lost_a_race = false;
  std::vector<uint64_t> stored_bytes(records.size());
  const auto on_stored = [&](size_t value, bool was_present) {
    const Contents& contents = values[value];
    has_lost_a_race |= was_present && contents.size() > 1;
    for (size_t i = 0; i < (was_present ? 1 : contents.size()); ++i) {
      const size_t record = contents[i].record;
      if (IsPacked(records[record]) && !was_present) {
        packs_.Remember(RecordHeader::Of(records[record]).Id(), place_of(contents, i));
      }
      stored_bytes[record] += contents[i].bytes;
      if (stored_bytes[record] < records[record].bytes) continue;
      outcomes[record] = was_present ? Outcome::kPresent : Outcome::kWritten;
      if (!was_present) meter_.CountWritten(records[record].bytes);
    }
  };
  return store_.Put(ranges, {}, fill, on_stored, deadline).ok() && has_lost_a_race;
}

}  // namespace kvdepot::tiers::helper
