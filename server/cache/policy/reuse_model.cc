#include "server/cache/policy/reuse_model.h"

#include <cmath>

namespace kvdepot::cache {
namespace {

constexpr size_t kBins = ReuseModel::kBins;
using Bins = std::array<double, kBins>;

// Evidence lasts this many requests, or a pool's worth of stores if that is longer.
constexpr double kMemoryRequests = 2048;

// How many reused requests weigh as much as the estimate that they correct. The narrower the claim,
// the more it takes.
constexpr double kDoubtOfAge = 2;
constexpr double kDoubtOfKind = 4;
constexpr double kDoubtOfKindAtAge = 16;

// The bins start at ages 0, 1, 2, 3, 4, 6, 8, 12 and so on.
constexpr uint32_t StartOf(size_t bin) { return bin < 2 ? bin : (2 + bin % 2) << (bin / 2 - 1); }
constexpr uint32_t WidthOf(size_t bin) { return StartOf(bin + 1) - StartOf(bin); }
constexpr size_t BinOf(uint32_t age) {
  const size_t bits = std::bit_width(age);
  return age < 2 ? age : 2 * (bits - 1) + (age >> (bits - 2)) % 2;
}
static_assert(StartOf(kBins) == ReuseModel::kHorizon && BinOf(StartOf(kBins) - 1) == kBins - 1);

// Before any evidence: reuse falls off with age, and what has come back is likelier to do so again.
double PriorRate(Kind kind, size_t bin) {
  return (TurnOf(kind) == 0 ? 0.4 : 0.6) / (StartOf(bin) + StartOf(bin + 1));
}

// Sets the reuse that was seen against what an estimate expected.
struct Comparison {
  double seen = 0;
  double expected = 0;

  double Correction(double doubt) const { return (seen + doubt) / (expected + doubt); }
};

// The most hits for each epoch of keeping, over all the ages up to which a chunk could be kept.
// Looking ahead matters: a conversation is seldom continued at once.
Bins WorthByAge(const Bins& rates) {
  Bins reused{};  // The share of those that enter the bin.
  for (size_t bin = 1; bin < kBins; ++bin) reused[bin] = -std::expm1(-rates[bin] * WidthOf(bin));

  Bins worth{};
  for (size_t from = 1; from < kBins; ++from) {
    double hits = 0;
    double kept = 0;
    for (size_t bin = from; bin < kBins; ++bin) {
      const double more = (1 - hits) * reused[bin];
      hits += more;
      kept += more / rates[bin];
      worth[from] = std::max(worth[from], hits / kept);
    }
    // The oldest of a kind stands for all of it, and the young had to be kept to grow old.
    if (from > 1) worth[from] = std::min(worth[from], worth[from - 1]);
  }
  worth[0] = worth[1];
  return worth;
}

}  // namespace

void ReuseModel::AdvanceTo(uint32_t epoch) {
  if (epoch == epoch_) return;
  while (epoch_ != epoch) EndEpoch();
  Learn();
}

void ReuseModel::CountRequest(size_t chunks) {
  ++requests_in_epoch_;
  ++requests_;
  requested_chunks_ += chunks;
}

ReuseModel::Watch ReuseModel::Start(Kind kind, uint32_t chunks) {
  watched_[epoch_ % kHorizon][kind] += chunks;
  return {epoch_, chunks, kind};
}

void ReuseModel::Reused(const Watch& watch) {
  const uint32_t age = epoch_ - watch.epoch;
  if (age < kHorizon) reused_[watch.kind][BinOf(age)] += watch.chunks;
  Abandon(watch);
}

void ReuseModel::Abandon(const Watch& watch) {
  if (epoch_ - watch.epoch < kHorizon) watched_[watch.epoch % kHorizon][watch.kind] -= watch.chunks;
}

double ReuseModel::Worth(Kind kind, double age) const {
  if (age >= kHorizon) return 0;
  const size_t bin = BinOf(static_cast<uint32_t>(age));
  const double next = bin + 1 < kBins ? worth_[kind][bin + 1] : 0;
  return std::lerp(worth_[kind][bin], next, (age - StartOf(bin)) / WidthOf(bin));
}

void ReuseModel::EndEpoch() {
  const double fade = 1 - std::min(1.0 / kEpochsPerPool, requests_in_epoch_ / kMemoryRequests);
  requests_in_epoch_ = 0;
  requests_ *= fade;
  requested_chunks_ *= fade;
  for (uint32_t age = 0; age < kHorizon; ++age) {
    const auto& waiting = watched_[(epoch_ - age) % kHorizon];
    for (Kind kind = 0; kind < kKinds; ++kind) waited_[kind][BinOf(age)] += waiting[kind];
  }
  for (Table* table : {&reused_, &waited_}) {
    for (Bins& bins : *table) {
      for (double& evidence : bins) evidence *= fade;
    }
  }
  watched_[++epoch_ % kHorizon] = {};
}

void ReuseModel::Learn() { std::ranges::transform(EstimateRates(), worth_.begin(), WorthByAge); }

// One kind at one age has too few requests to go by. So the estimate starts from all kinds
// together, and ever smaller groups correct it as far as their evidence carries. The first epoch is
// left out: what all prompts share is reused there, and would drown the rest.
ReuseModel::Table ReuseModel::EstimateRates() const {
  const double request = requests_ > 0 ? requested_chunks_ / requests_ : 1;
  Table rates{};
  double level = 1;  // Carries over to the ages that nothing has reached yet.
  for (size_t bin = 1; bin < kBins; ++bin) {
    Comparison all;
    for (Kind kind = 0; kind < kKinds; ++kind) {
      all.seen += reused_[kind][bin];
      all.expected += waited_[kind][bin] * level * PriorRate(kind, bin);
    }
    level *= all.Correction(kDoubtOfAge * request);
    for (Kind kind = 0; kind < kKinds; ++kind) rates[kind][bin] = level * PriorRate(kind, bin);
  }

  const auto correct_groups = [&](auto group_of) {
    std::array<Comparison, kKinds> groups{};
    for (Kind kind = 0; kind < kKinds; ++kind) {
      for (size_t bin = 1; bin < kBins; ++bin) {
        groups[group_of(kind)].seen += reused_[kind][bin];
        groups[group_of(kind)].expected += waited_[kind][bin] * rates[kind][bin];
      }
    }
    for (Kind kind = 0; kind < kKinds; ++kind) {
      const double correction = groups[group_of(kind)].Correction(kDoubtOfKind * request);
      for (double& rate : rates[kind]) rate *= correction;
    }
  };
  correct_groups(TurnOf);
  correct_groups(SizeOf);

  for (Kind kind = 0; kind < kKinds; ++kind) {
    for (size_t bin = 1; bin < kBins; ++bin) {
      const Comparison one{reused_[kind][bin], waited_[kind][bin] * rates[kind][bin]};
      rates[kind][bin] *= one.Correction(kDoubtOfKindAtAge * request);
    }
  }
  return rates;
}

}  // namespace kvdepot::cache
