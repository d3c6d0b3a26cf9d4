#include "server/depot/lower/prefix_writer.h"

#include <absl/time/clock.h>

#include <set>

#include "server/cache/sweep.h"
#include "server/tiers/record_format.h"

namespace kvdepot::depot {
namespace {

constexpr size_t kObjectsInABatch = 1024;
constexpr size_t kMostKnownChunks = size_t{1} << 17;
// The ancestors of new chunks are renewed after this time, or this share of a drive was written.
constexpr absl::Duration kRenewalTime = absl::Minutes(1);
constexpr double kRenewalShare = 1.0 / 16;
constexpr absl::Duration kRetryTime = absl::Seconds(5);

Fate FateOf(tiers::Outcome outcome) {
  constexpr std::array kFates = {Fate::kFailed,     Fate::kWritten, Fate::kPresent,
                                 Fate::kOverBudget, Fate::kNoRoom,  Fate::kPurged};
  return kFates.at(static_cast<size_t>(outcome));
}

// An entry for each space: its object of this key, or null.
cache::Pins Peek(cache::Cache& cache, std::span<const cache::Space> spaces, const Key& key) {
  std::vector<cache::Event> events;
  events.reserve(spaces.size());
  for (const cache::Space& space : spaces) events.push_back({.space = space.id, .key = key});
  return cache.Peek(events, UINT64_MAX);
}

// What a chunk's full-attention objects take of a drive. Some ranks may have stored nothing yet.
double ShareOfChunk(const tiers::Tier& tier, std::span<const cache::Space> spaces) {
  std::map<std::pair<uint32_t, uint32_t>, const cache::Space*> of_one_layout;
  for (const cache::Space& space : spaces) {
    if (!space.reach) of_one_layout[{space.shard, space.group}] = &space;
  }
  if (spaces.empty()) return 0;
  const Key tenant = TenantId(spaces.front().tenant);
  double replicated = 0;
  double own = 0;
  std::set<uint32_t> shards;
  for (const auto& [place, space] : of_one_layout) {
    (space->replicated ? replicated : own) += tier.ShareOf(space->object_bytes, tenant);
    if (!space->replicated) shards.insert(space->shard);
  }
  if (shards.empty()) return replicated;
  return replicated + own * spaces.front().description->ranks / static_cast<double>(shards.size());
}

}  // namespace

// One namespace and salt, as a batch sees it.
struct PrefixWriter::Model {
  std::optional<Generations::Stamp> stamp;
  std::vector<cache::Space> spaces;
  bool needs_heads = false;  // Some group attends to the whole prefix.
  double chunk_share = 0;
};

// One chunk of a batch.
struct PrefixWriter::Step {
  struct Item {
    const cache::Space* space = nullptr;
    const cache::Object* object = nullptr;  // Null if it has left the host pool.
    std::optional<Fate> fate;
  };

  // Passes on to what follows that an ancestor or one of its own objects is missing.
  void NoteGap() const {
    std::optional<Fate>& gap = known->gap;
    gap = parent != nullptr ? parent->gap : std::nullopt;
    if (!gap && lacks_head) gap = Fate::kNoHead;
    for (const Item& item : items) {
      if (gap || item.space->reach || item.fate <= Fate::kPresent) continue;
      gap = item.fate == Fate::kEvicted ? Fate::kNoHead : item.fate;
    }
  }

  const Model* model = nullptr;
  Key key{};
  Key parent_key{};
  tiers::Placement placement;
  Known* known = nullptr;
  const Known* parent = nullptr;
  cache::Pins pins;
  std::vector<Item> items;
  bool lacks_head = false;  // Neither the host pool nor the tier is known to have it.
};

struct PrefixWriter::Batch {
  std::map<std::pair<Key, uint32_t>, Model> models;
  std::vector<Step> steps;
  uint64_t bytes = 0;
  size_t objects = 0;
};

PrefixWriter::PrefixWriter(tiers::Tier& tier, const Generations& generations, cache::Cache& cache,
                           bool shared, uint64_t batch_bytes)
    : tier_(tier),
      generations_(generations),
      cache_(cache),
      shared_(shared),
      batch_bytes_(batch_bytes) {}

void PrefixWriter::Offer(const cache::EventFeed::Batch& offers) {
  counts_.offered += offers.lost + offers.events.size();
  for (const cache::Event& event : offers.events) {
    if (!backlog_.Add(event, event.is_wanted ? Backlog::kHit : Backlog::kStored))
      ++counts_[Fate::kPresent];
  }
  const uint64_t lost = offers.lost + backlog_.Trim();
  counts_[Fate::kQueueFull] += lost;
  behind_ |= lost > 0;
}

void PrefixWriter::BeginFlush(std::span<const cache::Event> objects) {
  flushing_ = true;
  ++renewal_round_;
  ++retry_round_;
  tier_.Hold(true);
  backlog_.BeginFlush();
  for (const cache::Event& object : objects) backlog_.Add(object, Backlog::kFlush);
}

void PrefixWriter::EndFlush() {
  flushing_ = false;
  ++retry_round_;
  tier_.Hold(false);
  backlog_.EndFlush();
}

WriteCounts PrefixWriter::counts() const {
  WriteCounts counts = counts_;
  counts.queued = backlog_.objects();
  return counts;
}

void PrefixWriter::WriteBatch(absl::Time deadline) {
  // Ancestors that lapsed before their descendant's turn would be offered again for ever.
  if (!flushing_ && !backlog_.renewing()) AdvanceRounds();
  Batch batch;
  const auto has_room = [&](uint64_t bytes) {
    return batch.bytes < std::min(bytes, batch_bytes_) && batch.objects < kObjectsInABatch;
  };
  const size_t width = tier_.branches_at_once();
  while (has_room(batch_bytes_) && !backlog_.empty()) {
    // The oldest offers are the next to be evicted, so a tier that cannot keep up would get only
    // the beginning of each. The newest leave it time for the whole prompt.
    for (Backlog::Run& run : backlog_.Start(width, /*newest_first=*/behind_)) {
      const uint64_t end = batch.bytes + batch_bytes_ / width + 1;
      while (has_room(end) && backlog_.First(run)) TakeNext(run, batch);
    }
  }
  AskForUnwritable(batch, deadline);
  Write(batch, deadline);
  if (backlog_.empty()) behind_ = false;
}

void PrefixWriter::AdvanceRounds() {
  const absl::Time now = absl::Now();
  uint64_t failures = failures_;
  if (now >= retry_began_ + kRetryTime) {
    ++retry_round_;
    retry_began_ = now;
    failures = tier_.GetReport().failures;
  }
  if (now < renewal_began_ + kRenewalTime && share_written_ < kRenewalShare &&
      failures == failures_ && known_.size() < 2 * kMostKnownChunks) {
    return;
  }
  ++renewal_round_;
  renewal_began_ = now;
  share_written_ = 0;
  failures_ = failures;
  if (known_.size() > kMostKnownChunks) known_.clear();
}

bool PrefixWriter::IsCurrent(const ChunkId& id, const Model& model) const {
  const auto found = known_.find(id);
  if (found == known_.end() || !model.stamp) return false;
  const Known& known = found->second;
  return known.version == model.stamp->version() &&
         (known.gap ? known.retry_round == retry_round_ : known.renewal_round == renewal_round_);
}

const PrefixWriter::Model& PrefixWriter::ModelOf(const Key& name_space, uint32_t salt,
                                                 Batch& batch) {
  const auto [at, is_new] = batch.models.try_emplace({name_space, salt});
  Model& model = at->second;
  if (!is_new) return model;
  model.stamp = generations_.Find(name_space, salt);
  const auto note = [&](const cache::Space& space) {
    if (space.name_space == name_space) model.spaces.push_back(space);
    return false;
  };
  const cache::Sweep spaces_only(cache_, note, cache::Sweep::Action::kList);
  model.needs_heads =
      std::ranges::any_of(model.spaces, [](const cache::Space& space) { return !space.reach; });
  model.chunk_share = ShareOfChunk(tier_, model.spaces);
  return model;
}

void PrefixWriter::TakeNext(Backlog::Run& run, Batch& batch) {
  while (const auto first = backlog_.First(run)) {
    const auto [id, chunk] = *first;
    const Model& model = ModelOf(id.name_space, chunk->salt, batch);
    const ChunkId parent_id{id.name_space, chunk->parent};
    if (chunk->position > 0 && IsCurrent(parent_id, model)) {
      return AddStep(run, id, &known_.at(parent_id), batch);
    }
    // Positions fall along the way, so it ends even if a client's keys form a cycle.
    const Backlog::Chunk* const waiting = backlog_.Find(parent_id);
    if (chunk->position == 0 || !model.stamp || !model.needs_heads ||
        (waiting != nullptr && waiting->position >= chunk->position)) {
      return AddStep(run, id, nullptr, batch);
    }
    // Of a parent that has left the host pool, no ancestor is known.
    Backlog::Chunk parent{.priority = run.priority, .salt = chunk->salt};
    const cache::Pins pins = Peek(cache_, model.spaces, parent_id.key);
    for (const cache::Object* const object : pins.objects()) {
      if (object == nullptr || object->position() >= chunk->position) continue;
      parent.parent = object->parent();
      parent.position = object->position();
    }
    backlog_.PushFirst(run, parent_id, parent);
  }
}

void PrefixWriter::AddStep(Backlog::Run& run, const ChunkId& id, Known* parent, Batch& batch) {
  const Backlog::Chunk chunk = backlog_.TakeFirst(run);
  const Model& model = ModelOf(id.name_space, chunk.salt, batch);
  const bool tier_has_it = IsCurrent(id, model) && !known_.at(id).gap;

  const auto [at, is_new] = known_.try_emplace(id);
  Known& known = at->second;
  if (is_new) {
    known.prompt = known.branch =
        static_cast<uint32_t>(tiers::ChecksumOf(tiers::StoredForm(id.key)));
  }
  if (parent != nullptr) {
    if (!parent->first_child) parent->first_child = id.key;
    if (parent->first_child == id.key) known.branch = parent->branch;
    known.prompt = parent->prompt;
  }
  known.version = model.stamp ? model.stamp->version() : 0;
  known.renewal_round = renewal_round_;
  known.retry_round = retry_round_;

  Step& step = batch.steps.emplace_back(
      Step{.model = &model,
           .key = id.key,
           .parent_key = chunk.parent,
           .placement = {known.prompt, chunk.position, known.branch, run.priority == Backlog::kHit},
           .known = &known,
           .parent = parent,
           .pins = Peek(cache_, model.spaces, id.key),
           .lacks_head = model.needs_heads && !tier_has_it});
  size_t unknown_spaces = chunk.spaces.size();
  for (size_t i = 0; i < model.spaces.size(); ++i) {
    const cache::Space& space = model.spaces[i];
    const cache::Object* const object = step.pins[i];
    if (object != nullptr) batch.bytes += object->stored_bytes();
    if (std::ranges::count(chunk.spaces, space.id) > 0) {
      --unknown_spaces;
    } else if (object != nullptr && !tier_has_it) {
      ++counts_.offered;
    } else {
      continue;
    }
    Step::Item& item = step.items.emplace_back(Step::Item{&space, object});
    if (!space.reach) step.lacks_head = false;
    if (object == nullptr) {
      item.fate = Fate::kEvicted;
    } else if (!model.stamp) {
      item.fate = Fate::kFailed;
    } else if (shared_ && object->is_private()) {
      item.fate = Fate::kLocalOnly;  // It may be from before another daemon's purge.
    } else if (!model.stamp->Admits(*object) || object->provenance().salt != chunk.salt) {
      item.fate = Fate::kPurged;
    }
  }
  counts_[Fate::kEvicted] += unknown_spaces;
  behind_ |= unknown_spaces > 0;
  batch.objects += std::max<size_t>(step.items.size(), 1);

  // Stores may end out of order, so what was dropped for lack of this chunk gets another turn.
  if (known.gap != Fate::kNoHead || step.lacks_head || (parent != nullptr && parent->gap)) return;
  known.gap.reset();
  if (!known.first_child) return;
  backlog_.PushFirst(run, {id.name_space, *known.first_child},
                     {id.key, chunk.position + 1, run.priority, chunk.salt});
}

void PrefixWriter::AskForUnwritable(Batch& batch, absl::Time deadline) {
  std::vector<tiers::Record> records;
  std::vector<std::pair<Step*, Step::Item*>> askers;
  const auto ask = [&](Step& step, const cache::Space& space, Step::Item* item) {
    for (const bool coded : {false, true}) {
      if (!step.model->stamp || space.StoredBytes(coded) == 0) continue;
      records.push_back(step.model->stamp->RecordOf(space, step.key, coded));
      askers.emplace_back(&step, item);
    }
  };
  for (Step& step : batch.steps) {
    for (Step::Item& item : step.items) {
      if (item.fate) ask(step, *item.space, &item);
    }
    for (const cache::Space& space : step.model->spaces) {
      if (step.lacks_head && !space.reach) ask(step, space, nullptr);
    }
  }
  if (records.empty()) return;
  const std::vector<bool> found = tier_.Contains(records, deadline);
  for (size_t i = 0; i < found.size(); ++i) {
    const auto [step, item] = askers[i];
    if (found[i] && item != nullptr) item->fate = Fate::kPresent;
    if (found[i] && item == nullptr) step->lacks_head = false;
  }
}

void PrefixWriter::Write(Batch& batch, absl::Time deadline) {
  std::vector<tiers::Record> records;
  std::vector<Step::Item*> items;
  for (Step& step : batch.steps) {
    // Beyond this a prompt's tail would overwrite its head. In a flush, the hold sees to that.
    const bool too_long =
        !flushing_ && step.placement.chunk > 0 &&
        (step.placement.chunk + 1.0) * step.model->chunk_share > tiers::kProtectedShare;
    step.NoteGap();
    for (Step::Item& item : step.items) {
      if (!item.fate) item.fate = too_long ? Fate::kNoRoom : step.known->gap;
      if (item.fate || !step.model->stamp) continue;
      const cache::Object& object = *item.object;
      while (object.gpu_only()) absl::SleepFor(absl::Microseconds(200));
      records.push_back(
          step.model->stamp->RecordOf(*item.space, step.key, object.coded(), &object.bytes()));
      records.back().placement = step.placement;
      records.back().provenance = object.provenance();
      // Windows and states are kept only here and there, so they have no neighbours.
      if (!item.space->reach) records.back().ancestors = {&step.parent_key, 1};
      items.push_back(&item);
    }
  }
  if (!records.empty()) {
    const std::vector<tiers::Outcome> outcomes = tier_.Write(
        records, flushing_ ? tiers::WriteMode::kFlush : tiers::WriteMode::kBehind, deadline);
    for (size_t i = 0; i < records.size(); ++i) {
      items[i]->fate = FateOf(outcomes[i]);
      if (items[i]->fate == Fate::kWritten)
        share_written_ += tier_.ShareOf(records[i].bytes, records[i].scope.tenant);
    }
  }
  for (const Step& step : batch.steps) {
    step.NoteGap();
    for (const Step::Item& item : step.items) {
      ++counts_[item.fate.value_or(Fate::kFailed)];
      behind_ |= item.fate == Fate::kEvicted;
    }
  }
}

}  // namespace kvdepot::depot
