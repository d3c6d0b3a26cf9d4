#include "server/tiers/tier.h"

#include <algorithm>

#include "common/status.h"
#include "server/tiers/record_format.h"

namespace kvdepot::tiers {

bool Lineage::FollowsLossOf(const Lineage& earlier) const {
  // A purge may delete one token instead of replacing it, so only the loss of all three counts.
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i] == earlier.tokens[i] || SerialOf(tokens[i]) != 0) return false;
  }
  return true;
}

absl::StatusOr<std::vector<Generation>> Tier::GenerationsOf(std::span<const Scope> scopes,
                                                            absl::Time deadline) {
  KVD_ASSIGN_OR_RETURN(const std::vector<Lineage> lineages, LineagesOf(scopes, deadline));
  std::vector<Generation> generations(lineages.size());
  std::ranges::transform(lineages, generations.begin(), &Lineage::generation);
  return generations;
}

}  // namespace kvdepot::tiers
