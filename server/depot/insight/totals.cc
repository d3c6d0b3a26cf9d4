#include "server/depot/insight/totals.h"

#include <algorithm>

namespace kvdepot::depot {

void Totals::Add(const LookupRecord& lookup, const LookupRecord* first_try) {
  const uint64_t chunk_tokens = lookup.profile->chunk_tokens;
  Counts& counts = RowOf(*(first_try != nullptr ? first_try : &lookup)->profile).now;
  for (size_t tier = 0; tier < lookup.hits.size(); ++tier) {
    counts.hit_tokens.at(tier) += lookup.hits.at(tier) * chunk_tokens;
  }
  if (!lookup.second_try) {
    counts.lookup_tokens += lookup.chunks * chunk_tokens;
    for (const Miss& miss : lookup.misses) {
      counts.missed_tokens.at(static_cast<size_t>(miss.reason)) += miss.chunks * chunk_tokens;
    }
    return;
  }

  uint64_t found = lookup.hit_chunks() * chunk_tokens;
  const auto take_back = [&found](uint64_t& missed, uint64_t most) {
    const uint64_t tokens = std::min({found, missed, most});
    missed -= tokens;
    found -= tokens;
  };
  for (const Miss& miss : first_try != nullptr ? first_try->misses : Misses()) {
    take_back(counts.missed_tokens.at(static_cast<size_t>(miss.reason)),
              miss.chunks * chunk_tokens);
  }
  for (uint64_t& missed : counts.missed_tokens) take_back(missed, found);
}

std::map<Totals::Label, Totals::Counts> Totals::Report() {
  std::map<Label, Counts> report;
  for (auto& [label, row] : rows_) {
    Counts counts = row.now;
    std::ranges::transform(counts.missed_tokens, row.reported.missed_tokens,
                           counts.missed_tokens.begin(), std::ranges::max);
    counts.saved_microseconds = row.saved;
    report[label] = row.reported = counts;
  }
  return report;
}

Totals::Row& Totals::RowOf(const Profile& profile) {
  Label label(profile.tenant, profile.model);
  if (rows_.size() >= kMostLabels && !rows_.contains(label)) label = {};
  return rows_[label];
}

}  // namespace kvdepot::depot
