#include "server/depot/lower/fetch.h"

#include <absl/time/clock.h>

namespace kvdepot::depot {
namespace {

constexpr uint64_t kReadBytes = 64 * kMiB;
constexpr Provenance kNoCopy{.stored_at = UINT32_MAX};
// A step gets this long however little there is to recompute, since it may have to wait for a CPU.
constexpr absl::Duration kLeastStepTime = absl::Milliseconds(100);

}  // namespace

Fetch::Fetch(cache::Cache& cache, std::span<const std::unique_ptr<LowerTier>> tiers,
             Request request)
    : cache_(cache), tiers_(tiers), request_(std::move(request)) {}

bool Fetch::Survey() {
  // First, so that a purge which comes after we have the generations also stops the writer.
  writer_.emplace(
      cache_, request_.spaces,
      cache::Chain{.keys = keys(), .ends_request = true, .is_fetched = true, .salt = request_.salt},
      memory::kAnyNode);
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    stamps_.push_back(tier->generations().Find(request_.spaces.front().name_space, request_.salt));
    findings_.has_tier_down |= !stamps_.back();
  }
  if (std::ranges::none_of(stamps_, &std::optional<Generations::Stamp>::has_value)) return false;
  for (const cache::Space& space : request_.spaces) {
    for (const bool cached : cache_.Contents(space, keys()))
      sources_.push_back(cached ? kHost : kNowhere);
  }
  coded_.resize(sources_.size());
  hit_ = surveyed_hit_ = HitWithin(keys().size());
  return hit_ < keys().size();
}

bool Fetch::Locate() {
  auto end = static_cast<uint32_t>(keys().size());
  for (uint32_t chunk = hit_; chunk < end; ++chunk) {
    const std::vector<Place> first_gap = Lacking({chunk, chunk + 1}, /*only_full_attention=*/true);
    if (first_gap.empty()) continue;
    // Most lookups end here, so this is all that a stalled tier costs them.
    if (!Ask(first_gap, /*is_first=*/true)) end = chunk;
    break;
  }
  if (end > hit_) {
    Ask(Lacking({0, end}, /*only_full_attention=*/false), /*is_first=*/false);
    hit_ = HitWithin(end);
  }
  for (const std::unique_ptr<LowerTier>& tier : tiers_) {
    findings_.has_tier_down |= hit_ < keys().size() && !tier->GetReport().reachable;
  }
  const bool has_full =
      std::ranges::count(request_.spaces, cache::Reach(), &cache::Space::reach) > 0;
  findings_.located_chunks = hit_;
  findings_.shared_chunks = has_full ? hit_ : 0;
  while (has_full && findings_.shared_chunks < end &&
         Lacking({findings_.shared_chunks, findings_.shared_chunks + 1}, true).empty()) {
    ++findings_.shared_chunks;
  }
  if (hit_ > surveyed_hit_) Plan();
  if (absl::Now() >= deadline()) AbandonAtDeadline();
  return hit_ > surveyed_hit_ && IsWorthGoingOn();
}

void Fetch::Plan() {
  writer_->EndAt(hit_);
  read_from_.assign(hit_, kHost);
  bytes_from_.assign(tiers_.size(), std::vector<uint64_t>(hit_ + 1));
  for (uint32_t chunk = hit_; chunk-- > 0;) {
    for (std::vector<uint64_t>& bytes : bytes_from_) bytes[chunk] = bytes[chunk + 1];
    for (size_t space = 0; space < request_.spaces.size(); ++space) {
      const cache::Space& its = request_.spaces[space];
      const Source source = SourceOf(space, chunk);
      if (source < 0 || chunk < cache::FirstNeeded(its.reach, hit_)) continue;
      bytes_from_[source][chunk] += its.StoredBytes(coded_[IndexOf(space, chunk)]);
      to_read_.insert(keys()[chunk]);
      first_to_read_ = chunk;
    }
  }
}

absl::Duration Fetch::RecomputeTime() const {
  if (request_.prefill_tokens_per_second == 0) return absl::InfiniteDuration();
  // With a window or a state, nothing that has been read can hit until the last batch has come.
  const bool has_windows = std::ranges::any_of(
      request_.spaces, [](const auto& space) { return space.reach.has_value(); });
  const size_t first = has_windows ? surveyed_hit_ : std::max(surveyed_hit_, next_chunk());
  const size_t end = to_read_.empty() ? keys().size() : hit_;
  return absl::Seconds(static_cast<double>((end - first) * request_.chunk_tokens) /
                       request_.prefill_tokens_per_second);
}

absl::Time Fetch::deadline() const {
  return std::min(request_.deadline, last_step_ + std::max(RecomputeTime(), kLeastStepTime));
}

void Fetch::AbandonAtDeadline() {
  Abandon(absl::Now() >= request_.deadline ? Abandoned::kTimeout : Abandoned::kTooSlow);
}

bool Fetch::IsWorthGoingOn() {
  if (abandoned_) return false;
  last_step_ = absl::Now();
  absl::Duration read_time;
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    const auto bytes = static_cast<double>(bytes_from_[tier][next_chunk()]);
    const std::optional<double> rate = tiers_[tier]->read_rate().Current(last_step_);
    if (bytes > 0 && rate) read_time += absl::Seconds(bytes / std::max(*rate, 1.0));
  }
  if (read_time > RecomputeTime()) Abandon(Abandoned::kTooSlow);
  if (last_step_ >= request_.deadline) Abandon(Abandoned::kTimeout);
  if (request_.is_cancelled()) Abandon(Abandoned::kCancelled);
  return !abandoned_;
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

tiers::Record Fetch::RecordOf(const Generations::Stamp& stamp, const Place& place) const {
  const cache::Space& space = request_.spaces[place.space];
  tiers::Record record = stamp.RecordOf(space, keys()[place.chunk], place.coded);
  if (!space.reach) record.ancestors = std::span(keys()).first(place.chunk);
  return record;
}

bool Fetch::Ask(std::vector<Place> places, bool is_first) {
  for (size_t tier = 0; tier < tiers_.size() && !places.empty(); ++tier) {
    const absl::Time start = absl::Now();
    if (!stamps_[tier] || !tiers_[tier]->generations().up() || start >= deadline()) continue;
    const absl::Duration patience =
        is_first ? tiers_[tier]->tier().answer_time() : absl::InfiniteDuration();
    const std::vector<Place> forms = InEachForm(places);
    std::vector<tiers::Record> records;
    records.reserve(forms.size());
    std::vector<Provenance> copies(forms.size(), kNoCopy);
    for (const auto& [space, chunk, coded] : forms) {
      records.push_back(RecordOf(*stamps_[tier], {space, chunk, coded}));
      records.back().found = &copies[records.size() - 1];
    }
    const std::vector<bool> found =
        tiers_[tier]->tier().Contains(records, std::min(start + patience, deadline()));
    NoteCopies(copies, stamps_[tier]->oldest);
    if (absl::Now() >= start + patience && std::ranges::count(found, true) == 0 &&
        tiers_[tier]->shared()) {
      tiers_[tier]->generations().MarkDown(
          absl::DeadlineExceededError("a lookup got no answer in time"));
      findings_.abandoned_unlocated = Abandoned::kTooSlow;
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

void Fetch::NoteCopies(std::span<const Provenance> copies, uint32_t oldest) {
  findings_.has_expired_copy |=
      std::ranges::any_of(copies, [&](const Provenance& copy) { return copy.stored_at < oldest; });
}

void Fetch::CheckGenerations() {
  // Our generation of a shared tier may be a second old, and another daemon may just have purged.
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    std::optional<Generations::Stamp>& stamp = stamps_[tier];
    if (bytes_from_[tier][next_chunk()] == 0) stamp.reset();
    if (!stamp) continue;
    const auto now = tiers_[tier]->tier().GenerationsOf({&stamp->scope, 1}, deadline());
    if (!now.ok() || now->front() != stamp->generation) stamp.reset();
  }
}

bool Fetch::ReadBatch() {
  if (!IsWorthGoingOn()) return false;
  const absl::Time due = deadline();
  CheckGenerations();
  const auto needed = [this](size_t space, uint32_t chunk) {
    return chunk >= cache::FirstNeeded(request_.spaces[space].reach, hit_);
  };
  const auto coded = [this](size_t space, uint32_t chunk) -> bool {
    return coded_[IndexOf(space, chunk)];
  };
  std::vector<cache::Writer::Reservation> batch = writer_->Reserve(kReadBytes, needed, coded);
  const size_t reserved = batch.size();
  batch = Fill(std::move(batch), due);
  if (batch.size() < reserved)
    absl::Now() >= due ? AbandonAtDeadline() : Abandon(Abandoned::kFailed);
  writer_->Publish(std::move(batch));
  if (const cache::StoreTally& tally = writer_->tally(); tally.shed > 0) {
    const bool was_purged = tally.shortage == cache::Shortage::kNone;
    Abandon(was_purged ? Abandoned::kCancelled : Abandoned::kNoRoom);
  }
  return !writer_->done() && IsWorthGoingOn();
}

std::vector<cache::Writer::Reservation> Fetch::Fill(std::vector<cache::Writer::Reservation> batch,
                                                    absl::Time deadline) {
  std::vector<cache::Writer::Reservation> filled;
  for (size_t tier = 0; tier < tiers_.size(); ++tier) {
    if (!stamps_[tier]) continue;
    std::vector<tiers::Record> records;
    records.reserve(batch.size());
    std::vector<Provenance> copies(batch.size(), kNoCopy);
    for (const cache::Writer::Reservation& room : batch) {
      records.push_back(
          RecordOf(*stamps_[tier], {static_cast<uint32_t>(room.space), room.chunk, room.coded}));
      records.back().memory = &room.bytes;
      records.back().found = &copies[records.size() - 1];
    }
    if (records.empty()) break;
    const std::vector<bool> found = tiers_[tier]->Read(records, deadline);
    NoteCopies(copies, stamps_[tier]->oldest);
    std::vector<cache::Writer::Reservation> left;
    for (size_t i = 0; i < batch.size(); ++i) {
      batch[i].is_private = !tiers_[tier]->shared();
      batch[i].stored_at = copies[i].stored_at;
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

std::optional<Fetch::Loss> Fetch::Finish() {
  if (!abandoned_) return std::nullopt;
  const uint32_t cached = CachedChunks();
  // Unless it has located a longer hit, it does not know what it has lost.
  if (cached >= (to_read_.empty() ? keys().size() : hit_)) return std::nullopt;
  (to_read_.empty() ? findings_.abandoned_unlocated : findings_.abandoned) = abandoned_;
  return Loss{*abandoned_, uint64_t{hit_ - std::min(hit_, cached)} * request_.chunk_tokens};
}

ByHitTier Fetch::CountHit(uint32_t chunks) const {
  ByHitTier hits{chunks};
  for (const Source source :
       std::span(read_from_).first(std::min<size_t>(chunks, read_from_.size()))) {
    if (source == kHost) continue;
    tiers_[source]->CountHit(request_.chunk_tokens);
    --hits[0];
    ++hits.at(tiers_[source]->shared() ? 2 : 1);
  }
  return hits;
}

}  // namespace kvdepot::depot
