#include "tests/support/hybrid_worker.h"

#include "client/harness/attach.h"

namespace kvdepot::test {
namespace {

std::vector<Addresses> AddressesOf(const HybridWorker::Tables& tables) {
  std::vector<Addresses> addresses;
  for (const Ids& blocks : tables) addresses.emplace_back(Blocks{blocks});
  return addresses;
}

}  // namespace

HybridWorker::HybridWorker(Backend backend, std::vector<GroupShape> groups, size_t blocks,
                           const std::string& socket, const Worker::Edit& edit)
    : groups_(std::move(groups)) {
  ClientOptions options{.name_space = {"hybrid", "1"}};
  Layout layout;
  for (const GroupShape& group : groups_) {
    const auto& part =
        parts_.emplace_back(Must(harness::PagedWorker::Create(backend, group.shape, blocks)));
    part->memory().AddTo(options);
    EngineGroup& engine_group = layout.engine_groups.emplace_back(
        EngineGroup{.tokens_per_block = group.shape.block_tokens, .null_block = 0});
    for (Layer& layer : part->Options().layout.value_or(Layout()).layers) {
      engine_group.layers.push_back(layout.layers.size());
      layer.name = std::to_string(layout.layers.size());
      layer.window_tokens = group.window;
      layer.recurrent = group.recurrent;
      layer.replica_of = group.replica_of;
      layout.layers.push_back(layer);
    }
  }
  options.layout = layout;
  if (edit) edit(options);
  rank_ = options.rank;
  client_ = Must(harness::Attach(options, socket));
}

HybridWorker::Tables HybridWorker::Consecutive(int64_t first, size_t chunks) const {
  Tables tables;
  for (const GroupShape& group : groups_) {
    tables.push_back(Range(first, chunks * client_->chunk_tokens() / group.shape.block_tokens));
  }
  return tables;
}

Outcome HybridWorker::Store(std::span<const Key> keys, uint32_t first_chunk, const Tables& tables,
                            bool ends_request) {
  for (size_t g = 0; g < groups_.size(); ++g) {
    Must(parts_[g]->Fill(ContentOf(g, keys.subspan(first_chunk)), SlotsOf(g, tables[g])));
  }
  return client_->Store({keys, first_chunk, AddressesOf(tables), ends_request}).Wait();
}

Outcome HybridWorker::Load(std::span<const Key> keys, const Tables& tables, uint64_t lease,
                           bool by_layer) {
  for (const auto& part : parts_) Must(part->Poison());
  return client_
      ->Load({.keys = keys, .addresses = AddressesOf(tables), .lease = lease, .by_layer = by_layer})
      .Wait();
}

absl::Status HybridWorker::Verify(std::span<const Key> keys, const Tables& tables) const {
  for (size_t g = 0; g < groups_.size(); ++g) {
    KVD_RETURN_IF_ERROR(Within(fmt::format("group {}", g),
                               parts_[g]->Verify(ContentOf(g, keys), SlotsOf(g, tables[g]))));
  }
  return absl::OkStatus();
}

uint32_t HybridWorker::HitChunks(std::span<const Key> keys) {
  const Hit hit = client_->Lookup(keys).get();
  Must(hit.status);
  client_->Release(hit.lease);
  return hit.chunks;
}

std::vector<Key> HybridWorker::ContentOf(size_t group, std::span<const Key> keys) const {
  std::vector<Key> content(keys.begin(), keys.end());
  for (Key& key : content) {
    key[3] ^= group;
    key[4] ^= groups_[group].replica_of.value_or(rank_);
  }
  return content;
}

Ids HybridWorker::SlotsOf(size_t group, Ids blocks) const {
  std::ranges::replace(blocks, 0, -1);
  return parts_[group]->SlotsOf(blocks);
}

}  // namespace kvdepot::test
