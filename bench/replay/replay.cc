#include "bench/replay/replay.h"

#include "server/cache/writer.h"

namespace kvdepot::bench {

std::vector<Key> KeysOf(const Prompt& prompt) {
  std::vector<Key> keys;
  keys.reserve(prompt.size());
  for (const uint64_t id : prompt) keys.push_back(std::bit_cast<Key>(std::array{id, id}));
  return keys;
}

double HitRate(const Trace& trace, uint64_t capacity_blocks, cache::Policy::Name policy) {
  // No byte is copied, so the smallest objects will do, and the pool is never touched.
  constexpr size_t kObjectBytes = memory::Allocator::kAlignment;
  constexpr size_t kBlocksInStep = 4;  // With blocks of 512 tokens, a common size of prefill step.
  constexpr double kLongestTrace = 1e9;  // Seconds, so that nanoseconds cannot overflow.
  const uint64_t blocks = CountBlocks(trace);
  const size_t pool_bytes = std::min(capacity_blocks, blocks) * kObjectBytes;
  const auto pool = std::make_unique_for_overwrite<std::byte[]>(pool_bytes);
  memory::Allocator allocator;
  allocator.AddSegment({pool.get(), pool_bytes}, 0);
  cache::Time now = 0;
  cache::Cache cache(allocator, {.policy = policy, .clock = [&now] { return now; }});

  const cache::Space space{.object_bytes = kObjectBytes};
  const std::span<const cache::Space> rank(&space, 1);
  uint64_t hits = 0;
  for (const auto& [seconds, prompt] : trace) {
    now = static_cast<cache::Time>(std::min(seconds, kLongestTrace) * 1e9);
    const std::vector<Key> keys = KeysOf(prompt);
    const uint32_t hit = cache.Lookup({&rank, 1}, keys).chunks;
    hits += hit;
    for (uint32_t first = hit; first < keys.size(); first += kBlocksInStep) {
      const size_t end = std::min(keys.size(), first + kBlocksInStep);
      cache::Chain step{{keys.begin() + first, keys.begin() + end},
                        first,
                        first > 0 ? keys[first - 1] : Key{},
                        end == keys.size()};
      cache::Writer writer(cache, rank, std::move(step), memory::kAnyNode);
      while (!writer.done()) {
        writer.Publish(writer.Reserve(pool_bytes, [](size_t, uint32_t) { return true; }));
      }
    }
  }
  return static_cast<double>(hits) / static_cast<double>(blocks);
}

}  // namespace kvdepot::bench
