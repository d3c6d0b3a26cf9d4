#pragma once

#include <atomic>
#include <map>
#include <string>

#include "server/depot/insight/lookup_record.h"

namespace kvdepot::depot {

// Hits, misses and saved prefill time, by tenant and model. Beyond kMostLabels such pairs, all
// others count as one with empty names. Not thread-safe.
class Totals {
 public:
  static constexpr size_t kMostLabels = 100;

  struct Counts {
    uint64_t lookup_tokens = 0;
    std::array<uint64_t, kHitTierNames.size()> hit_tokens{};
    std::array<uint64_t, kMissReasonNames.size()> missed_tokens{};
    uint64_t saved_microseconds = 0;
  };
  using Label = std::pair<std::string, std::string>;  // The tenant, and the model.

  // `first_try` is the lookup whose misses a second try has turned into hits, if that is known.
  void Add(const LookupRecord& lookup, const LookupRecord* first_try);
  // Loads add to it on any thread. It lives as long as this.
  std::atomic<uint64_t>& SavedMicrosecondsOf(const Profile& profile) {
    return RowOf(profile).saved;
  }

  // No count is less than in the report before. So if that came between the two tries of a lookup,
  // the misses are too many until later ones have made up for it.
  std::map<Label, Counts> Report();

 private:
  struct Row {
    Counts now;
    Counts reported;
    std::atomic<uint64_t> saved = 0;
  };

  Row& RowOf(const Profile& profile);

  std::map<Label, Row, std::less<>> rows_;
};

}  // namespace kvdepot::depot
