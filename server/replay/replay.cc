#include "server/replay/replay.h"

#include <algorithm>
#include <array>
#include <bit>

#include "server/cache/writer.h"

namespace kvdepot::replay {

Key KeyOf(uint64_t id) { return std::bit_cast<Key>(std::array{id, id}); }

std::vector<Key> KeysOf(const Prompt& prompt) {
  std::vector<Key> keys(prompt.size());
  std::ranges::transform(prompt, keys.begin(), KeyOf);
  return keys;
}

SimulatedPool::SimulatedPool(uint64_t bytes, cache::Policy::Name policy, bool may_decline)
    : bytes_(memory::Allocator::Aligned(bytes)),
      memory_(std::make_unique_for_overwrite<std::byte[]>(bytes_)),
      cache_(allocator_,
             {.policy = policy, .may_decline = may_decline, .clock = [this] { return now_; }}) {
  allocator_.AddSegment({memory_.get(), bytes_}, 0);
}

uint32_t SimulatedPool::Serve(const cache::Space& space, std::span<const Key> keys,
                              double tokens_per_key, cache::Time now) {
  constexpr double kTokensInStep = 2048;
  const auto step = static_cast<size_t>(std::max(kTokensInStep / tokens_per_key, 1.0));
  now_ = now;
  const std::span<const cache::Space> rank(&space, 1);
  const uint32_t hit = cache_.Lookup({&rank, 1}, keys).chunks;
  for (uint32_t first = hit; first < keys.size(); first += step) {
    const size_t end = std::min(keys.size(), first + step);
    const Key parent = first > 0 ? keys[first - 1] : Key{};
    Store(space, {{keys.begin() + first, keys.begin() + end}, first, parent, end == keys.size()},
          now);
  }
  return hit;
}

void SimulatedPool::Store(const cache::Space& space, const cache::Chain& chain, cache::Time now) {
  now_ = now;
  cache::Writer writer(cache_, {&space, 1}, chain, memory::kAnyNode);
  while (!writer.done()) {
    writer.Publish(writer.Reserve(bytes_, [](size_t, uint32_t) { return true; }));
  }
  has_shed_ |= writer.tally().shed + writer.tally().skipped > 0;
}

bool SimulatedPool::has_lost_nothing() const {
  return !has_shed_ && cache_.GetReport().evicted_objects == 0;
}

double HitRate(const Trace& trace, uint64_t capacity_blocks, cache::Policy::Name policy,
               uint32_t block_tokens) {
  constexpr size_t kObjectBytes = memory::Allocator::kAlignment;
  constexpr double kLongestTrace = 1e9;  // Seconds, so that nanoseconds cannot overflow.
  const uint64_t blocks = CountBlocks(trace);
  SimulatedPool pool(std::min(capacity_blocks, blocks) * kObjectBytes, policy);
  const cache::Space space{.object_bytes = kObjectBytes};
  uint64_t hits = 0;
  for (const auto& [seconds, prompt] : trace) {
    const auto now = static_cast<cache::Time>(std::min(seconds, kLongestTrace) * 1e9);
    hits += pool.Serve(space, KeysOf(prompt), block_tokens, now);
  }
  return static_cast<double>(hits) / static_cast<double>(blocks);
}

}  // namespace kvdepot::replay
