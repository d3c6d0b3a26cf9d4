#include "server/cache/policy/adaptive_policy.h"

#include <absl/hash/hash.h>

#include <cmath>
#include <limits>
#include <tuple>

namespace kvdepot::cache {
namespace {

constexpr uint64_t kTicksPerEpoch = kTicksPerPool / ReuseModel::kEpochsPerPool;

// On a request's new chunks. A later prompt that leaves them halfway is still recognised.
constexpr size_t kNewMarks = 4;

// Short enough to notice a scan before it reaches a hot set that fills most of the pool.
constexpr uint64_t kScanTicks = kTicksPerPool / 4;

// A tenant with a small quota may evict sooner than this. Epochs are then too coarse to beat LRU.
constexpr double kJudgedEpochs = 4;

// After this, a request that has still stored nothing is taken to be gone.
constexpr uint32_t kWaitingEpochs = ReuseModel::kEpochsPerPool;

uint64_t IdOf(uint64_t scope, const Key& key) {
  const auto words = std::bit_cast<std::array<uint64_t, 2>>(key);
  return absl::HashOf(scope, words[0], words[1]);
}

std::vector<uint64_t> IdsOf(uint64_t scope, std::span<const Key> keys) {
  std::vector<uint64_t> ids(keys.size());
  std::ranges::transform(keys, ids.begin(), [&](const Key& key) { return IdOf(scope, key); });
  return ids;
}

}  // namespace

std::vector<Kind> AdaptivePolicy::OnLookup(uint64_t scope, std::span<const Key> keys, size_t hit) {
  if (keys.empty() || (hit < keys.size() && IsRepeat(IdOf(scope, keys.back())))) return {};
  const std::vector<Id> ids = IdsOf(scope, keys);
  model_.CountRequest(ids.size());

  size_t known = ids.size();
  while (known > 0 && marks_.Find(ids[known - 1]) == nullptr) --known;
  // A prompt that goes on where another ended is its next turn. One that branches off starts anew.
  const Mark* const last = known > 0 ? marks_.Find(ids[known - 1]) : nullptr;
  const size_t turn = last != nullptr && last->ends_prompt ? last->turn + 1 : 0;
  const size_t new_chunks = ids.size() - std::max(known, hit);

  std::vector<Kind> kinds;
  const auto mark_reused = [&](size_t end, size_t uses) {
    // What others use too does not share the fate of this request's new chunks.
    MarkUpTo(end, ids, uses, KindOf(uses, uses > turn ? 0 : new_chunks), kinds);
  };
  for (size_t chunk = 0; chunk < known; ++chunk) {
    const Mark* const mark = marks_.Find(ids[chunk]);
    if (mark == nullptr) continue;
    if (mark->turn == 0) OnSecondUse(*mark, chunk >= hit);
    model_.Reused(mark->watch);
    mark_reused(chunk + 1, mark->turn + 1);
  }
  if (hit > known) {
    last_second_use_ = now_;
    mark_reused(hit, std::max<size_t>(turn, 1));
  }
  MarkRest(ids, turn, KindOf(turn, new_chunks), kinds);

  for (size_t chunk = hit; chunk < ids.size(); ++chunk) {
    notes_.Put(ids[chunk], {.epoch = model_.epoch(), .kind = kinds[chunk]});
  }
  return kinds;
}

std::vector<Kind> AdaptivePolicy::OnStore(uint64_t scope, const Key* parent,
                                          std::span<const Key> keys) {
  const std::vector<Id> ids = IdsOf(scope, keys);
  size_t known = ids.size();
  while (known > 0 && !notes_.Find(ids[known - 1]) && !marks_.Find(ids[known - 1])) --known;

  // Chunks that no lookup named are the output of the request before them, or else a new prompt.
  const Key* const before = known > 0 ? &keys[known - 1] : parent;
  const Note* const request = before != nullptr ? notes_.Find(IdOf(scope, *before)) : nullptr;
  Kind kind = request != nullptr ? request->kind : KindOf(0, ids.size() - known);
  std::vector<Kind> kinds(known);
  if (request == nullptr && known < ids.size()) {
    model_.CountRequest(ids.size());
    MarkRest(ids, 0, kind, kinds);
  }

  kinds.resize(ids.size());
  for (size_t chunk = ids.size(); chunk-- > 0;) {
    if (Note* const note = notes_.Find(ids[chunk])) {
      note->stored = true;
      kind = note->kind;
    } else if (chunk >= known) {
      notes_.Put(ids[chunk], {.kind = kind, .stored = true});  // For the other ranks.
    }
    kinds[chunk] = kind;
  }
  return kinds;
}

void AdaptivePolicy::Advance(uint64_t now) {
  now_ = now;
  model_.AdvanceTo(static_cast<uint32_t>(now / kTicksPerEpoch));
}

size_t AdaptivePolicy::Choose(std::span<const Candidate> candidates) const {
  const auto oldest = std::ranges::max_element(candidates, {}, [this](const Candidate& candidate) {
    return std::pair(AgeOf(candidate), ~candidate.last_use);
  });
  if (AgeOf(*oldest) < kJudgedEpochs) return oldest - candidates.begin();

  std::tuple<double, double, uint64_t, size_t> least(INFINITY, 0, 0, 0);
  for (const Candidate& candidate : candidates) {
    double worth = model_.Worth(candidate.kind, AgeOf(candidate));
    if (TurnOf(candidate.kind) == 0 && IsScanning()) worth = 0;
    // Even while it may yet be a batch: a batch is read once, and a hot set again and again.
    if (TurnOf(candidate.kind) >= 2 && MayBeScanning()) worth = std::numeric_limits<double>::max();
    least = std::min(
        least, {worth, -AgeOf(candidate), candidate.last_use, &candidate - candidates.data()});
  }
  return std::get<3>(least);
}

bool AdaptivePolicy::IsRepeat(Id last) {
  const Note* const note = notes_.Find(last);
  return note != nullptr && !note->stored && model_.epoch() - note->epoch < kWaitingEpochs;
}

void AdaptivePolicy::OnSecondUse(const Mark& mark, bool missed) {
  // A batch that is stored first and read later looks like a scan, though LRU would keep it. Once
  // that has cost a hit, the policy is patient for as long as batches come.
  const bool ends_batch =
      MayBeScanning() && model_.epoch() - mark.watch.epoch < ReuseModel::kEpochsPerPool;
  if (ends_batch && (missed || now_ < patient_until_)) {
    patient_until_ = now_ + ReuseModel::kHorizon * kTicksPerEpoch;
  }
  last_second_use_ = now_;
}

bool AdaptivePolicy::MayBeScanning() const { return now_ - last_second_use_ > kScanTicks; }

bool AdaptivePolicy::IsScanning() const {
  return now_ - last_second_use_ > (now_ < patient_until_ ? kTicksPerPool : kScanTicks);
}

double AdaptivePolicy::AgeOf(const Candidate& candidate) const {
  return candidate.AgeAt(now_) / kTicksPerEpoch;
}

void AdaptivePolicy::MarkUpTo(size_t end, std::span<const Id> ids, size_t turn, Kind kind,
                              std::vector<Kind>& kinds) {
  // A scan says nothing about the new prompts that will come after it.
  const size_t watched = turn == 0 && IsScanning() ? 0 : end - kinds.size();
  const Mark mark{.watch = model_.Start(kind, watched),
                  .turn = static_cast<uint16_t>(std::min<size_t>(turn, UINT16_MAX)),
                  .ends_prompt = end == ids.size()};
  marks_.Put(ids[end - 1], mark, [this](const Mark& old) { model_.Abandon(old.watch); });
  kinds.resize(end, kind);
}

void AdaptivePolicy::MarkRest(std::span<const Id> ids, size_t turn, Kind kind,
                              std::vector<Kind>& kinds) {
  const size_t first = kinds.size();
  for (size_t part = 1; part <= kNewMarks; ++part) {
    const size_t end = first + (ids.size() - first) * part / kNewMarks;
    if (end > kinds.size()) MarkUpTo(end, ids, turn, kind, kinds);
  }
}

}  // namespace kvdepot::cache
