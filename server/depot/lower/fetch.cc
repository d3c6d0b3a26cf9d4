#include "server/depot/lower/fetch.h"

#include <absl/time/clock.h>

namespace kvdepot::depot {
namespace {

// For one chunk. Most lookups end there, so this is all that a stalled tier costs them.
constexpr absl::Duration kFirstQuestion = absl::Milliseconds(100);
constexpr uint64_t kReadBytes = 64 * kMiB;

}  // namespace

Fetch::Fetch(cache::Cache& cache, std::span<const std::unique_ptr<LowerTier>> tiers,
             Request request)
    : cache_(cache), tiers_(tiers), request_(std::move(request)) {}

bool Fetch::Survey() {
  // First, so that a purge which comes after we have the generations also stops the writer.
  writer_.emplace(cache_, request_.spaces,
                  cache::Chain{.keys = keys(), .ends_request = true, .is_fetched = true},
                  memory::kAnyNode);
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    stamps_.push_back(tier->generations().Find(request_.spaces.front().name_space));
  }
  if (std::ranges::none_of(stamps_, &std::optional<Generations::Stamp>::has_value)) return false;
  for (const cache::Space& space : request_.spaces) {
    for (const bool cached : cache_.Contents(space, keys()))
      sources_.push_back(cached ? kHost : kNowhere);
  }
  coded_.resize(sources_.size());
  hit_ = HitWithin(keys().size());
  return hit_ < keys().size();
}

bool Fetch::Locate() {
  auto end = static_cast<uint32_t>(keys().size());
  for (uint32_t chunk = hit_; chunk < end; ++chunk) {
    const std::vector<Place> first_gap = Lacking({chunk, chunk + 1}, /*only_full_attention=*/true);
    if (first_gap.empty()) continue;
    if (!Ask(first_gap, kFirstQuestion)) end = chunk;
    break;
  }
  if (end == hit_) return false;
  Ask(Lacking({0, end}, /*only_full_attention=*/false), absl::InfiniteDuration());
  const uint32_t host_hit = std::exchange(hit_, HitWithin(end));
  return hit_ > host_hit;
}

uint32_t Fetch::HitWithin(uint32_t chunks) {
  std::vector<cache::Reach> reaches;
  reaches.reserve(request_.spaces.size());
  for (const cache::Space& space : request_.spaces) reaches.push_back(space.reach);
  return cache::LongestHit(reaches, chunks, [this](size_t space, uint32_t chunk) {
    return SourceOf(space, chunk) != kNowhere;
  });
}

std::vector<Fetch::Place> Fetch::Lacking(ChunkRange chunks, bool only_full_attention) {
  std::vector<Place> places;
  for (uint32_t chunk = chunks.first; chunk < chunks.end; ++chunk) {
    for (uint32_t space = 0; space < request_.spaces.size(); ++space) {
      const cache::Reach reach = request_.spaces[space].reach;
      // A longer hit than we have needs no window from before that one's.
      const bool wanted =
          !reach || (!only_full_attention && chunk >= cache::FirstNeeded(reach, hit_));
      if (wanted && SourceOf(space, chunk) == kNowhere) places.push_back({space, chunk});
    }
  }
  return places;
}

std::vector<Fetch::Place> Fetch::InEachForm(std::span<const Place> places) const {
  std::vector<Place> forms;
  for (const Place& place : places) {
    forms.push_back(place);
    if (request_.spaces[place.space].coded_bytes > 0) {
      forms.push_back({place.space, place.chunk, /*coded=*/true});
    }
  }
  return forms;
}

bool Fetch::Ask(std::vector<Place> places, absl::Duration patience) {
  for (size_t tier = 0; tier < tiers_.size() && !places.empty(); ++tier) {
    const absl::Time start = absl::Now();
    if (!stamps_[tier] || !tiers_[tier]->generations().up() || start >= request_.deadline) continue;
    const std::vector<Place> forms = InEachForm(places);
    std::vector<tiers::Record> records;
    records.reserve(forms.size());
    for (const auto& [space, chunk, coded] : forms) {
      records.push_back(stamps_[tier]->RecordOf(request_.spaces[space], keys()[chunk], coded));
    }
    const std::vector<bool> found =
        tiers_[tier]->tier().Contains(records, std::min(start + patience, request_.deadline));
    if (absl::Now() >= start + patience && std::ranges::count(found, true) == 0 &&
        tiers_[tier]->shared()) {
      tiers_[tier]->generations().MarkDown(
          absl::DeadlineExceededError("a lookup got no answer in time"));
    }
    for (size_t i = 0; i < forms.size(); ++i) {
      if (!found[i]) continue;
      SourceOf(forms[i].space, forms[i].chunk) = static_cast<Source>(tier);
      coded_[IndexOf(forms[i].space, forms[i].chunk)] = forms[i].coded;
    }
    std::erase_if(places, [this](const Place& place) {
      return SourceOf(place.space, place.chunk) != kNowhere;
    });
  }
  return places.empty();
}

void Fetch::Read() {
  // Our generation of a shared tier may be a second old, and another daemon may just have purged.
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    std::optional<Generations::Stamp>& stamp = stamps_[tier];
    if (std::ranges::count(sources_, tier) == 0) stamp.reset();
    if (!stamp) continue;
    const auto now = tiers_[tier]->tier().GenerationsOf({&stamp->scope, 1}, request_.deadline);
    if (!now.ok() || now->front() != stamp->generation) stamp.reset();
  }

  read_from_.assign(hit_, kHost);
  writer_->EndAt(hit_);
  const auto needed = [this](size_t space, uint32_t chunk) {
    return chunk >= cache::FirstNeeded(request_.spaces[space].reach, hit_);
  };
  const auto coded = [this](size_t space, uint32_t chunk) -> bool {
    return coded_[IndexOf(space, chunk)];
  };
  for (bool whole = true; whole && !writer_->done() && absl::Now() < request_.deadline;) {
    std::vector<cache::Writer::Reservation> batch = writer_->Reserve(kReadBytes, needed, coded);
    const size_t reserved = batch.size();
    batch = Fill(std::move(batch));
    whole = batch.size() == reserved;
    writer_->Publish(std::move(batch));
  }
}

std::vector<cache::Writer::Reservation> Fetch::Fill(std::vector<cache::Writer::Reservation> batch) {
  std::vector<cache::Writer::Reservation> filled;
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    if (!stamps_[tier]) continue;
    std::vector<tiers::Record> records;
    records.reserve(batch.size());
    for (const cache::Writer::Reservation& room : batch) {
      records.push_back(stamps_[tier]->RecordOf(request_.spaces[room.space], keys()[room.chunk],
                                                room.coded, &room.bytes));
    }
    if (records.empty()) break;
    const std::vector<bool> found = tiers_[tier]->tier().Read(records, request_.deadline);
    std::vector<cache::Writer::Reservation> left;
    for (size_t i = 0; i < batch.size(); ++i) {
      batch[i].is_private = !tiers_[tier]->shared();
      if (found[i]) read_from_[batch[i].chunk] = static_cast<Source>(tier);
      (found[i] ? filled : left).push_back(std::move(batch[i]));
    }
    batch = std::move(left);
  }
  // A chunk is linked to its parent as it is published.
  std::ranges::stable_sort(filled, {}, &cache::Writer::Reservation::chunk);
  return filled;
}

uint32_t Fetch::host_hit() const {
  const auto read = std::ranges::find_if(read_from_, [](Source source) { return source != kHost; });
  return read == read_from_.end() ? UINT32_MAX : read - read_from_.begin();
}

void Fetch::CountHit(uint32_t chunks, uint32_t chunk_tokens) const {
  for (const Source source :
       std::span(read_from_).first(std::min<size_t>(chunks, read_from_.size()))) {
    if (source != kHost) tiers_[source]->CountHit(chunk_tokens);
  }
}

}  // namespace kvdepot::depot
