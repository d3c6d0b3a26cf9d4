#include "server/cache/policy/adaptive_policy.h"

#include <absl/hash/hash.h>

#include <cmath>
#include <limits>
#include <tuple>

namespace kvdepot::cache {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// After so many pools with no first reuse, it is a scan. The scan then gets this share of the pool.
constexpr double kScanPools = 0.25;
constexpr double kScansShare = 0.5;

// Of a chunk in a scope. A collision could only misjudge an object.
uint64_t IdOf(uint64_t scope, const Key& key) {
  const auto words = std::bit_cast<std::array<uint64_t, 2>>(key);
  return absl::HashOf(scope, words[0], words[1]);
}

}  // namespace

bool AdaptivePolicy::Scope::IsScanning() const {
  // A batch that is stored first and read later looks the same, until it has cost hits.
  return unreused > kScanPools && history.for_long().gain() > -0.005;
}

// Where recency is all there is to know, or the traffic has just changed, the estimates only add
// noise. So the policy nears LRU as far as it fails to beat it. The more LRU misses, the more may
// be gained, and the more it dares to try.
double AdaptivePolicy::Scope::Caution() const {
  constexpr double kWantedGain = 0.02;
  constexpr double kStake = 0.01;  // Of what LRU misses.
  constexpr double kSteepness = 80;
  double shortfall = 0;
  for (const History::Comparison& sums : {history.recently(), history.for_long()}) {
    shortfall = std::max(shortfall, kWantedGain - sums.gain() - kStake * sums.possible_gain());
  }
  return std::exp(kSteepness * shortfall);
}

std::vector<Kind> AdaptivePolicy::OnLookup(uint64_t scope, std::span<const Key> keys,
                                           const Found& found, Time now) {
  Scope* const own = keys.empty() ? nullptr : Use(scope);
  if (own == nullptr) return {};
  // A request that has not been scheduled yet may ask again.
  const Note* const last =
      found.hit < keys.size() ? notes_.Find(IdOf(scope, keys.back())) : nullptr;
  if (last != nullptr && !last->stored && stored_ - last->left_at < 1) return {};

  const History::Request request = own->history.OnRequest(keys, found, now);
  if (request.has_first_reuse) own->unreused = 0;
  std::vector<Kind> kinds;
  kinds.reserve(keys.size());
  for (const Traits traits : request.traits) kinds.push_back(own->first_kind + traits);
  for (size_t chunk = found.hit; chunk < keys.size(); ++chunk) {
    notes_.Put(IdOf(scope, keys[chunk]), {stored_, kinds[chunk]});
  }
  return kinds;
}

std::vector<Kind> AdaptivePolicy::OnStore(uint64_t scope, const Key* parent,
                                          std::span<const Key> keys, Time now) {
  std::vector<Kind> kinds(keys.size(), kUnknownKind);
  Scope* const own = Use(scope);
  if (own == nullptr) return kinds;
  const auto note_on = [&](const Key& key) { return notes_.Find(IdOf(scope, key)); };
  size_t known = keys.size();
  while (known > 0 && !note_on(keys[known - 1]) && !own->history.HasMark(keys[known - 1])) --known;

  // Chunks that no lookup named are the output of the request before them, or else a new prompt.
  const Key* const before = known > 0 ? &keys[known - 1] : parent;
  const Note* const request = before != nullptr ? note_on(*before) : nullptr;
  Kind kind = request != nullptr ? request->kind : kUnknownKind;
  if (request == nullptr && known < keys.size()) {
    kind = own->first_kind + own->history.OnNewPrompt(keys.subspan(known), now);
  }
  for (size_t chunk = keys.size(); chunk-- > 0;) {
    if (Note* const note = note_on(keys[chunk])) {
      note->stored = true;
      kind = note->kind;
    } else if (chunk >= known) {
      notes_.Put(IdOf(scope, keys[chunk]), {.kind = kind, .stored = true});  // For the other ranks.
    }
    kinds[chunk] = kind;
  }
  return kinds;
}

void AdaptivePolicy::OnPublish(uint64_t scope, const Shares& shares, Time now) {
  constexpr double kResolution = kScansShare / 64;
  stored_ += shares.of_pool;
  for (const std::unique_ptr<Scope>& each : scopes_) {
    auto& passes = each->recent_passes;
    if (passes.empty() || each->passed >= passes.back().first + kResolution) {
      passes.emplace_back(each->passed, now);
    }
    each->passed += each->id == scope ? shares.of_limit : shares.of_pool;
    each->unreused += each->id == scope ? shares.of_limit : 0;
    while (passes.size() > 1 && passes[1].first <= each->passed - kScansShare) passes.pop_front();
  }
}

size_t AdaptivePolicy::Choose(std::span<const Candidate> candidates, Time now) const {
  const size_t oldest = Oldest(candidates, now);
  std::tuple least(Priority(candidates[oldest], /*is_oldest=*/true, now), Time{0}, oldest);
  for (size_t i = 0; i < candidates.size(); ++i) {
    const double value = Priority(candidates[i], /*is_oldest=*/false, now);
    least = std::min(least, {value, candidates[i].last_use, i});
  }
  return std::get<2>(least);
}

double AdaptivePolicy::Priority(const Candidate& candidate, bool is_oldest, Time now) const {
  // Of what nothing is known, only the oldest goes; but not before what a scan has left.
  const double unknown = is_oldest ? std::numeric_limits<double>::min() : kNever;
  if (candidate.kind == kUnknownKind) return unknown;
  const Scope& scope = *scopes_[(candidate.kind - 1) / kCombinations];
  const auto traits = static_cast<Traits>(candidate.kind - scope.first_kind);
  if (ValueOf(Trait::kTurn, traits) == 0 && scope.IsScanning()) {
    return candidate.last_use < scope.recent_passes.front().second ? 0 : kNever;
  }
  const ReuseModel& model = scope.history.model();
  if (!model.has_evidence()) return unknown;
  return model.Worth(traits, now - candidate.last_use) / candidate.bias() *
         (is_oldest ? 1 : scope.Caution());
}

AdaptivePolicy::Scope* AdaptivePolicy::Use(uint64_t id) {
  auto scope = std::ranges::find(scopes_, id, &Scope::id);
  if (scope == scopes_.end()) {
    if (scopes_.size() < kMostScopes) {
      scope = scopes_.emplace(scope);
    } else {
      scope = std::ranges::min_element(scopes_, {}, &Scope::last_use);
      if (stored_ - (*scope)->last_use < 1) return nullptr;
    }
    *scope = std::make_unique<Scope>();
    (*scope)->id = id;
    (*scope)->first_kind = 1 + (scope - scopes_.begin()) * kCombinations;
  }
  (*scope)->last_use = stored_;
  return scope->get();
}

}  // namespace kvdepot::cache
