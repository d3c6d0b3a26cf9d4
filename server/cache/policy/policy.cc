#include "server/cache/policy/policy.h"

#include "server/cache/policy/adaptive_policy.h"

namespace kvdepot::cache {
namespace {

// With only one kind, the least recently used object goes.
class LruPolicy final : public Policy {
 public:
  std::vector<Kind> OnLookup(uint64_t /*scope*/, std::span<const Key> /*keys*/,
                             size_t /*hit*/) override {
    return {};
  }
  std::vector<Kind> OnStore(uint64_t /*scope*/, const Key* /*parent*/,
                            std::span<const Key> keys) override {
    return std::vector<Kind>(keys.size());
  }
  void Advance(uint64_t now) override { now_ = now; }
  size_t Choose(std::span<const Candidate> candidates) const override {
    const auto age = [this](const Candidate& candidate) { return candidate.AgeAt(now_); };
    return std::ranges::max_element(candidates, {}, age) - candidates.begin();
  }

 private:
  uint64_t now_ = 0;
};

}  // namespace

std::unique_ptr<Policy> Policy::Create(Name name) {
  if (name == Name::kLru) return std::make_unique<LruPolicy>();
  return std::make_unique<AdaptivePolicy>();
}

}  // namespace kvdepot::cache
