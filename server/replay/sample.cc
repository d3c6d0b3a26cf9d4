#include "server/replay/sample.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "server/replay/replay.h"

namespace kvdepot::replay {
namespace {

constexpr size_t kBlocks = 16;

uint64_t SampleHashOf(uint32_t scope, const Key& key) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  const auto [low, high] = std::bit_cast<std::array<uint64_t, 2>>(key);
  const uint64_t mixed = (low + high * kOdd + scope) * kOdd;
  return (mixed ^ mixed >> 32) * kOdd;
}

Curve::Point SimulateOne(const Simulation& simulation, uint64_t pool_bytes, uint64_t lookup_tokens,
                         const std::function<bool()>& is_wanted) {
  // A unit is large enough that the allocator's rounding does not show.
  const double scale = 64 * memory::Allocator::kAlignment / simulation.unit_bytes;
  SimulatedPool pool(static_cast<uint64_t>(static_cast<double>(pool_bytes) * scale),
                     simulation.policy, simulation.may_decline);
  double missed_tokens = 0;
  for (const std::shared_ptr<const Sample::Block>& block : simulation.blocks) {
    if (!is_wanted()) break;
    for (const Sample::Step& step : block->steps) {
      const Key scope = KeyOf(step.scope);
      const cache::Space space{.id = scope,
                               .object_bytes = static_cast<uint64_t>(step.bytes_per_id * scale),
                               .name_space = scope};
      std::vector<Key> keys = KeysOf(block->IdsOf(step));
      if (step.is_store) {
        pool.Store(space, {std::move(keys), step.position, KeyOf(step.parent)}, step.time);
      } else {
        const uint32_t hit = pool.Serve(space, keys, step.tokens_per_id, step.time);
        missed_tokens += static_cast<double>(step.ids - hit) * step.tokens_per_id;
      }
    }
  }
  // The hits would be a worse estimate: it is chance whether a chunk that all prompts share is in
  // the sample.
  const uint64_t missed = std::min<uint64_t>(std::llround(missed_tokens), lookup_tokens);
  return {pool_bytes, lookup_tokens - missed, pool.has_lost_nothing()};
}

}  // namespace

std::vector<uint64_t> Sample::Block::IdsOf(const Step& step) const {
  std::vector<uint64_t> ids(step.ids);
  uint32_t node = step.last_node;
  for (size_t i = ids.size(); i-- > 0; node = nodes[node].before) ids[i] = nodes[node].id;
  return ids;
}

// A smaller sample has fewer chunks in the pool, so that it still spans many times the pool.
Sample::Sample(uint64_t pool_bytes, size_t most_bytes)
    : block_bytes_(most_bytes / kBlocks),
      unit_bytes_(static_cast<double>(pool_bytes) /
                  static_cast<double>(std::clamp<size_t>(most_bytes / 4096, 256, 4096))),
      ends_(std::clamp<size_t>(most_bytes / 1024, 64, 8192)) {}

void Sample::AddLookup(const Source& source, std::span<const Key> keys) {
  unrecorded_tokens_ += keys.size() * source.chunk_tokens;
  Add(source, keys, {});
}

void Sample::AddStore(const Source& source, const Key* parent, std::span<const Key> keys) {
  for (size_t rest = keys.size(); rest-- > 0;) {
    const Key* const before = rest > 0 ? &keys[rest - 1] : parent;
    if (before == nullptr) return;
    const uint64_t hash = SampleHashOf(source.scope, *before);
    if (EndAt(hash).hash != hash) continue;
    const End end = std::exchange(EndAt(hash), {});
    return Add(source, keys.subspan(rest),
               {.position = end.position, .parent = end.last_id, .is_store = true});
  }
}

void Sample::Add(const Source& source, std::span<const Key> keys, Step step) {
  const auto chunk_bytes = static_cast<double>(source.chunk_bytes);
  const double rate = std::min(chunk_bytes / unit_bytes_, 1.0);
  const auto threshold = static_cast<uint64_t>(rate * 0x1p32);
  uint32_t id = step.parent;
  for (const Key& key : keys) {
    const uint64_t hash = SampleHashOf(source.scope, key);
    if (hash >> 32 >= threshold) continue;
    id = static_cast<uint32_t>(hash ^ hash >> 32);
    uint32_t& node = open_nodes_[id];
    if (node == 0 || open_.nodes[node].before != step.last_node) {
      node = open_.nodes.size();
      open_.nodes.push_back({id, step.last_node});
    }
    step.last_node = node;
    ++step.ids;
  }
  const uint64_t last = SampleHashOf(source.scope, keys.back());
  EndAt(last) = {last, step.position + step.ids, id};
  if (step.ids == 0) return;

  step.time = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_).count();
  step.asked_tokens = std::exchange(unrecorded_tokens_, 0);
  step.scope = source.scope;
  step.bytes_per_id = static_cast<float>(chunk_bytes / rate);
  step.tokens_per_id = static_cast<float>(source.chunk_tokens / rate);
  open_.steps.push_back(step);
  if (open_.bytes() < block_bytes_) return;

  full_.push_back(std::make_shared<Block>(open_));  // A copy has no spare capacity.
  open_ = {};
  open_nodes_.clear();
  size_t bytes = 0;
  for (const std::shared_ptr<const Block>& block : full_) bytes += block->bytes();
  for (; bytes > kBlocks * block_bytes_; full_.pop_front()) bytes -= full_.front()->bytes();
}

Sample::Blocks Sample::Snapshot() const {
  Blocks blocks(full_.begin(), full_.end());
  if (!open_.steps.empty()) blocks.push_back(std::make_shared<Block>(open_));
  return blocks;
}

Curve Simulate(const Simulation& simulation, std::span<const uint64_t> pool_bytes,
               const std::function<bool()>& is_wanted) {
  Curve curve;
  if (simulation.blocks.empty()) return curve;
  for (const std::shared_ptr<const Sample::Block>& block : simulation.blocks) {
    for (const Sample::Step& step : block->steps) curve.lookup_tokens += step.asked_tokens;
  }
  const std::chrono::nanoseconds span(simulation.blocks.back()->steps.back().time -
                                      simulation.blocks.front()->steps.front().time);
  curve.seconds = span / std::chrono::seconds(1);
  for (const uint64_t bytes : pool_bytes) {
    curve.points.push_back(SimulateOne(simulation, bytes, curve.lookup_tokens, is_wanted));
  }
  return curve;
}

}  // namespace kvdepot::replay
