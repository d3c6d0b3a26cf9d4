#include "server/cache/policy/policy.h"

#include "server/cache/policy/adaptive_policy.h"

namespace kvdepot::cache {
namespace {

class LruPolicy final : public Policy {
 public:
  std::vector<Kind> OnLookup(uint64_t /*scope*/, std::span<const Key> /*keys*/,
                             const Found& /*found*/, Time /*now*/) override {
    return {};
  }
  std::vector<Kind> OnStore(uint64_t /*scope*/, const Key* /*parent*/, std::span<const Key> keys,
                            Time /*now*/) override {
    return std::vector<Kind>(keys.size(), kUnknownKind);
  }
  void OnPublish(uint64_t /*scope*/, const Shares& /*shares*/, Time /*now*/) override {}
  size_t Choose(std::span<const Candidate> candidates, Time now) const override {
    return Oldest(candidates, now);
  }
};

}  // namespace

std::unique_ptr<Policy> Policy::Create(Name name) {
  if (name == Name::kLru) return std::make_unique<LruPolicy>();
  return std::make_unique<AdaptivePolicy>();
}

size_t Policy::Oldest(std::span<const Candidate> candidates, Time now) {
  const auto age = [now](const Candidate& candidate) {
    return std::pair(static_cast<double>(now - candidate.last_use) * candidate.bias(),
                     now - candidate.last_use);
  };
  return std::ranges::max_element(candidates, {}, age) - candidates.begin();
}

}  // namespace kvdepot::cache
