#include "server/depot/insight/observer.h"

#include <absl/hash/hash.h>

#include <algorithm>
#include <bit>
#include <ranges>

#include "common/limits.h"

namespace kvdepot::depot {
namespace {

replay::Sample::Source SourceOf(const Profile& profile) {
  uint64_t full_bytes = 0;
  uint64_t all_bytes = 0;
  for (const cache::Space& space : profile.spaces) {
    all_bytes += space.object_bytes;
    if (!space.reach) full_bytes += space.object_bytes;
  }
  // Not absl::HashOf, which differs in each process: the same traffic must give the same sample.
  const uint32_t scope = std::bit_cast<std::array<uint32_t, 4>>(profile.spaces.front().id)[0];
  return {scope, full_bytes > 0 ? full_bytes : all_bytes, profile.chunk_tokens};
}

}  // namespace

// A loss takes 8 bytes, a lookup up to 400, and a prompt 40.
ObserverLimits::ObserverLimits(uint64_t pool_bytes)
    : losses(std::clamp<uint64_t>(pool_bytes / 4096, 1024, 4 * kMiB)),
      lookups(std::clamp<uint64_t>(pool_bytes / (256 * kKiB), 64, 16384)),
      prompts(std::clamp<uint64_t>(pool_bytes / (128 * kKiB), 128, 65536)),
      sample_bytes(std::clamp<uint64_t>(pool_bytes / 256, 64 * kKiB, 16 * kMiB)) {}

Observer::Observer(const cache::Cache& cache, uint64_t pool_bytes, bool has_lower_tiers)
    : cache_(cache),
      has_lower_tiers_(has_lower_tiers),
      limits_(pool_bytes),
      sample_(pool_bytes, limits_.sample_bytes) {}

Observer::Record Observer::OnLookup(std::shared_ptr<LookupRecord> lookup, std::span<const Key> keys,
                                    uint64_t prompt_id) {
  const Profile& profile = *lookup->profile;
  const bool lacks_rank =
      !lookup->misses.empty() && lookup->misses.front().reason == MissReason::kRankAbsent;
  if (!lookup->second_try && !keys.empty() && !profile.spaces.empty() && !lacks_rank) {
    if (prompt_id != 0) {
      const auto [prompt, owner] = OwnerOf(profile, prompt_id);
      const bool is_new =
          lookup->hit_chunks() == 0 && lookup->misses.front().reason == MissReason::kNeverSeen;
      if (is_new && owner.prompt == prompt && owner.profile->options != profile.options &&
          StillHas(owner)) {
        lookup->misses.front().reason = MissReason::kOtherIdentity;
        lookup->other = owner.profile;
      } else {
        owner = {prompt, keys.front(), lookup->profile};
      }
    }
    sample_.AddLookup(SourceOf(profile), keys);
    std::erase_if(feeds_, [&](const std::weak_ptr<RequestFeed>& each) {
      const std::shared_ptr<RequestFeed> feed = each.lock();
      if (feed) feed->Add(lookup->time, lookup->profile, keys);
      return !feed;
    });
  }
  if (lookup->second_try && lookup->hit_chunks() == 0) return lookup;

  totals_.Add(*lookup, lookup->second_try ? FirstTryOf(*lookup) : nullptr);
  if (lookup->request_id.empty()) return lookup;
  if (recent_.size() == limits_.lookups) recent_.pop_front();
  return recent_.emplace_back(std::move(lookup));
}

void Observer::OnStore(const std::shared_ptr<const Profile>& profile, const Key* parent,
                       std::span<const Key> keys) {
  if (profile->spaces.empty()) return;
  if (parent == nullptr) {
    const auto [prompt, owner] = OwnerOf(*profile, absl::HashOf(keys.front()));
    owner = {prompt, keys.front(), profile};
  }
  sample_.AddStore(SourceOf(*profile), parent, keys);
}

std::shared_ptr<RequestFeed> Observer::OpenFeed() {
  auto feed = std::make_shared<RequestFeed>();
  std::erase_if(feeds_, std::mem_fn(&std::weak_ptr<RequestFeed>::expired));
  feeds_.push_back(feed);
  return feed;
}

std::pair<uint64_t, Observer::Owner&> Observer::OwnerOf(const Profile& profile,
                                                        uint64_t prompt_id) {
  const uint64_t prompt = absl::HashOf(profile.tenant, profile.model, prompt_id) | 1;
  return {prompt, owners_[prompt / 2 % owners_.size()]};
}

bool Observer::StillHas(const Owner& owner) const {
  const std::span<const Key> key(&owner.first_key, 1);
  const auto holds = [&](const cache::Space& space) -> bool {
    return cache_.Contents(space, key).front();
  };
  if (std::ranges::any_of(owner.profile->spaces, holds)) return true;
  if (!has_lower_tiers_) return false;
  const std::optional<cache::Cache::Gap> gap = cache_.GapAt(owner.profile->spaces, key);
  return gap && gap->loss.cause == cache::Loss::Cause::kEvicted;
}

const LookupRecord* Observer::FirstTryOf(const LookupRecord& second) const {
  constexpr size_t kFarthestBack = 256;
  for (size_t back = 1; back <= std::min(recent_.size(), kFarthestBack); ++back) {
    const LookupRecord& earlier = *recent_[recent_.size() - back];
    if (earlier.request_id == second.request_id && !earlier.second_try &&
        earlier.profile->tenant == second.profile->tenant) {
      return &earlier;
    }
  }
  return nullptr;
}

}  // namespace kvdepot::depot
