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
  const uint64_t blocks = CountBlocks(trace);
  const size_t pool_bytes = std::min(capacity_blocks, blocks) * kObjectBytes;
  const auto pool = std::make_unique_for_overwrite<std::byte[]>(pool_bytes);
  memory::Allocator allocator;
  allocator.AddSegment({pool.get(), pool_bytes}, 0);
  cache::Cache cache(allocator, SIZE_MAX, policy);

  const cache::Space space{.object_bytes = kObjectBytes};
  const std::span<const cache::Space> rank(&space, 1);
  uint64_t hits = 0;
  for (const Prompt& prompt : trace) {
    std::vector<Key> keys = KeysOf(prompt);
    hits += cache.Lookup({&rank, 1}, keys).chunks;
    cache::Writer writer(cache, rank, {.keys = std::move(keys), .ends_request = true}, 0);
    while (!writer.done()) {
      writer.Publish(writer.Reserve(pool_bytes, [](size_t, uint32_t) { return true; }));
    }
  }
  return static_cast<double>(hits) / static_cast<double>(blocks);
}

}  // namespace kvdepot::bench
