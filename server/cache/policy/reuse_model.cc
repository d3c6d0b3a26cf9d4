#include "server/cache/policy/reuse_model.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

namespace kvdepot::cache {
namespace {

constexpr size_t kBins = ReuseModel::kBins;
using Bins = std::array<double, kBins>;

constexpr double kMillisecond = 1e6;
constexpr size_t kRequestsPerUpdate = 32;
constexpr double kMemoryRequests = 4096;  // Evidence fades over so many.
constexpr double kDoubt = 16;  // So many requests weigh as much as the estimate that they correct.

const std::array<double, kBins + 1> kStarts = [] {
  std::array<double, kBins + 1> starts{};
  for (size_t bin = 1; bin <= kBins; ++bin) starts[bin] = kMillisecond * std::exp2(0.5 * bin);
  return starts;
}();

// Each bin with its neighbours, which count half as much for each step away.
Bins Smoothed(const Bins& bins) {
  Bins sums{};
  for (size_t bin = 0; bin < kBins; ++bin) {
    sums[bin] += bins[bin];
    for (size_t step = 1; step <= 2 && bin + step < kBins; ++step) {
      sums[bin] += bins[bin + step] / (2.0 * step);
      sums[bin + step] += bins[bin] / (2.0 * step);
    }
  }
  return sums;
}

// The most hits for the time of keeping, over all the ages up to which a chunk could be kept.
// Looking ahead matters: a conversation is seldom continued at once.
Bins WorthByAge(const Bins& rates) {
  // Keeping through a stretch of bins, for a chunk that enters it.
  struct Stretch {
    double hits;
    double time;
  };
  Bins worth{};
  std::vector<Stretch> later;  // The nearest is last, and has the best rate of hits.
  for (size_t bin = kBins; bin-- > 0;) {
    const double hits = -std::expm1(-rates[bin] * (kStarts[bin + 1] - kStarts[bin]));
    Stretch best{hits, hits / rates[bin]};
    for (; !later.empty() && later.back().hits * best.time > best.hits * later.back().time;
         later.pop_back()) {
      best.time += (1 - best.hits) * later.back().time;
      best.hits += (1 - best.hits) * later.back().hits;
    }
    later.push_back(best);
    worth[bin] = best.hits / best.time;
  }
  return worth;
}

}  // namespace

Time ReuseModel::StartOf(size_t bin) { return static_cast<Time>(kStarts[bin]); }

void ReuseModel::CountRequest(size_t chunks, Time now) {
  ++requests_;
  requested_chunks_ += chunks;
  if (++requests_since_ == kRequestsPerUpdate) Learn(now);
}

void ReuseModel::Change(const Group& group, double chunks, Time time) {
  waiting_[group.traits][group.bin] += chunks;
  waited_[group.traits][group.bin] += chunks * static_cast<int64_t>(learnt_at_ - time);
}

double ReuseModel::Worth(Traits traits, Time age) const {
  const auto at = static_cast<double>(age);
  const size_t next = std::ranges::upper_bound(kStarts, at) - kStarts.begin();
  if (next >= kBins) return 0;
  return std::lerp(worth_[traits][next - 1], worth_[traits][next],
                   (at - kStarts[next - 1]) / (kStarts[next] - kStarts[next - 1]));
}

void ReuseModel::Learn(Time now) {
  const double fade = 1 - kRequestsPerUpdate / kMemoryRequests;
  requests_ *= fade;
  requested_chunks_ *= fade;
  double reused = 0;
  for (size_t traits = 0; traits < kCombinations; ++traits) {
    for (size_t bin = 0; bin < kBins; ++bin) {
      double& waited = waited_[traits][bin];
      waited = fade * std::max(0.0, waited + waiting_[traits][bin] * (now - learnt_at_));
      reused += reused_[traits][bin] *= fade;
    }
  }
  learnt_at_ = now;
  requests_since_ = 0;
  has_evidence_ = reused >= kDoubt * request_chunks();
  if (!has_evidence_) return;

  // One combination at one age has too few requests to go by. So the estimate starts from all
  // requests together, and ever smaller classes correct it as far as their evidence carries.
  Table& rates = worth_;
  EstimateByAge(rates);
  for (const bool by_age : {false, true}) {
    for (const Trait trait : kTraits) Correct(rates, std::bind_front(ValueOf, trait), by_age);
  }
  Correct(rates, std::identity(), /*by_age=*/true);
  std::ranges::transform(rates, worth_.begin(), WorthByAge);
}

// Where evidence is thin, the rate falls in inverse proportion to age, which is the order of LRU.
void ReuseModel::EstimateByAge(Table& rates) const {
  constexpr double kLeastLevel = 1e-9;
  const double doubt = kDoubt * request_chunks();
  double level = kLeastLevel;  // The rate times the age.
  for (size_t bin = 0; bin < kBins; ++bin) {
    const double age = std::midpoint(kStarts[bin], kStarts[bin + 1]);
    double reused = 0;
    double waited = 0;
    for (size_t traits = 0; traits < kCombinations; ++traits) {
      reused += reused_[traits][bin];
      waited += waited_[traits][bin];
    }
    level = std::max((reused + doubt * level) / (waited / age + doubt), kLeastLevel);
    for (Bins& bins : rates) bins[bin] = level / age;
  }
}

template <typename ClassOf>
void ReuseModel::Correct(Table& rates, ClassOf class_of, bool by_age) const {
  const size_t classes = class_of(kCombinations - 1) + 1;
  std::vector<Bins> seen(classes);
  std::vector<Bins> expected(classes);
  for (size_t traits = 0; traits < kCombinations; ++traits) {
    const size_t own = class_of(traits);
    for (size_t bin = 0; bin < kBins; ++bin) {
      seen[own][bin] += reused_[traits][bin];
      expected[own][bin] += waited_[traits][bin] * rates[traits][bin];
    }
  }
  for (std::vector<Bins>* table : {&seen, &expected}) {
    for (Bins& bins : *table) {
      if (by_age) {
        bins = Smoothed(bins);
      } else {
        bins.fill(std::reduce(bins.begin(), bins.end()));
      }
    }
  }
  const double doubt = kDoubt * request_chunks();
  for (size_t traits = 0; traits < kCombinations; ++traits) {
    const size_t own = class_of(traits);
    for (size_t bin = 0; bin < kBins; ++bin) {
      rates[traits][bin] *= (seen[own][bin] + doubt) / (expected[own][bin] + doubt);
    }
  }
}

}  // namespace kvdepot::cache
