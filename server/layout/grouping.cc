#include "server/layout/grouping.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "common/chunk_tokens.h"
#include "common/hash.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"
#include "server/layout/heads.h"

namespace kvdepot::layout {
namespace {

// A transfer group that is still taking layers.
struct Draft {
  TransferGroup group;
  std::vector<LayerShape> shapes;
};

std::string NameOf(const Layout& layout, uint32_t layer) {
  return fmt::format("layout.layers[{}] ({})", layer, Quote(layout.layers[layer].name));
}

std::string NeedsOf(const Layer& layer) {
  if (layer.recurrent) return "recurrent state";
  return layer.window_tokens ? fmt::format("a window of {}", *layer.window_tokens) : "no window";
}

absl::Status CheckNames(const Layout& layout) {
  if (layout.layers.empty() || layout.layers.size() > limits::kLayers) {
    return InvalidArgument("layout.layers: {} given; there must be from 1 to {}",
                           layout.layers.size(), limits::kLayers);
  }
  std::set<std::string_view> names;
  for (uint32_t i = 0; i < layout.layers.size(); ++i) {
    const std::string& name = layout.layers[i].name;
    if (name.empty() || !names.insert(name).second) {
      return InvalidArgument("{}: name is empty or used twice; give each layer its own",
                             NameOf(layout, i));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<EngineGroup>> EngineGroupsOf(const Layout& layout) {
  if (!layout.engine_groups.empty()) return layout.engine_groups;
  const absl::StatusOr<LayerShape> first = ShapeOf(layout.layers.front(), std::nullopt);
  if (!first.ok()) return Within(NameOf(layout, 0), first.status());
  EngineGroup all{.layers = std::vector<uint32_t>(layout.layers.size()),
                  .tokens_per_block = first->tokens_per_block};
  std::iota(all.layers.begin(), all.layers.end(), 0);
  return std::vector{all};
}

// Maps each layer that is in an engine group to that group.
absl::StatusOr<std::map<uint32_t, uint32_t>> Membership(const Layout& layout,
                                                        std::span<const EngineGroup> groups) {
  if (groups.size() > limits::kGroups) {
    return InvalidArgument("layout.engine_groups: {} given; the limit is {}", groups.size(),
                           limits::kGroups);
  }
  std::map<uint32_t, uint32_t> membership;
  for (uint32_t g = 0; g < groups.size(); ++g) {
    const uint32_t tokens = groups[g].tokens_per_block;
    if (tokens == 0 || tokens > limits::kChunkTokens) {
      return InvalidArgument("layout.engine_groups[{}].tokens_per_block is {}; it must be 1 to {}",
                             g, tokens, limits::kChunkTokens);
    }
    for (const uint32_t layer : groups[g].layers) {
      if (layer >= layout.layers.size()) {
        return InvalidArgument("layout.engine_groups[{}].layers names layer {}, but there are {}",
                               g, layer, layout.layers.size());
      }
      if (const auto [place, added] = membership.emplace(layer, g); !added) {
        return InvalidArgument("{} is listed in engine groups {} and {}; list it once",
                               NameOf(layout, layer), place->second, g);
      }
    }
  }
  if (membership.empty()) return InvalidArgument("layout.engine_groups list no layer to cache");
  return membership;
}

// `layer` is layout.layers[index], or one of its heads.
absl::Status AddToDraft(const Layout& layout, uint32_t index, const Layer& layer, LayerShape shape,
                        const TransferGroup& blank, std::vector<Draft>& drafts) {
  auto draft = std::ranges::find_if(drafts, [&](const Draft& other) {
    return other.group.engine_group == blank.engine_group &&
           other.group.replica_of == layer.replica_of && other.group.head == layer.heads &&
           other.shapes.front().signature == shape.signature;
  });
  if (draft == drafts.end()) {
    draft = drafts.insert(draft, {.group = blank});
    draft->group.head = layer.heads;
  } else if (const uint32_t first = draft->group.layers.front();
             NeedsOf(layout.layers[first]) != NeedsOf(layer)) {
    return InvalidArgument(
        "different sliding window sizes in one group: {} has {} and {} has {}; "
        "put them in separate engine groups",
        NameOf(layout, first), NeedsOf(layout.layers[first]), NameOf(layout, index),
        NeedsOf(layer));
  }
  draft->group.layers.push_back(index);
  draft->shapes.push_back(std::move(shape));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Draft>> SortLayers(const Layout& layout,
                                              std::span<const EngineGroup> engine_groups) {
  KVD_ASSIGN_OR_RETURN(const auto membership, Membership(layout, engine_groups));
  std::vector<Draft> drafts;
  size_t heads = 0;
  for (const auto& [index, engine_group] : membership) {
    const Layer& layer = layout.layers[index];
    const uint32_t tokens_per_block = engine_groups[engine_group].tokens_per_block;
    KVD_RETURN_IF_ERROR(Within(NameOf(layout, index), ShapeOf(layer, tokens_per_block).status()));
    const absl::StatusOr<std::vector<Layer>> parts = SplitByHead(layer);
    if (!parts.ok()) return Within(NameOf(layout, index), parts.status());
    heads += parts->size();
    if (heads > limits::kLayerHeads) {
      return InvalidArgument("layout.layers have more than the limit of {} heads in all",
                             limits::kLayerHeads);
    }

    const TransferGroup blank{.engine_group = engine_group,
                              .window_tokens = layer.window_tokens,
                              .recurrent = layer.recurrent,
                              .replica_of = layer.replica_of,
                              .null_block = engine_groups[engine_group].null_block};
    for (const Layer& part : *parts) {
      KVD_ASSIGN_OR_RETURN(LayerShape shape, ShapeOf(part, tokens_per_block));
      KVD_RETURN_IF_ERROR(AddToDraft(layout, index, part, std::move(shape), blank, drafts));
    }
  }
  if (drafts.size() > limits::kGroups) {
    return InvalidArgument("layout.layers form {} transfer groups; the limit is {}", drafts.size(),
                           limits::kGroups);
  }
  return drafts;
}

absl::StatusOr<uint32_t> ChooseChunkTokens(std::span<const EngineGroup> groups, uint32_t stated) {
  const uint64_t least = LeastChunkTokens(groups);
  const uint64_t tokens = stated == 0 ? least : stated;
  if (tokens > limits::kChunkTokens || tokens % least != 0) {
    return InvalidArgument(
        "chunk_tokens is {}; it must be a multiple of {}, to hold whole blocks, and at most {}",
        tokens, least, limits::kChunkTokens);
  }
  return tokens;
}

absl::StatusOr<TransferGroup> Finish(const Draft& draft, uint32_t chunk_tokens) {
  const LayerShape& shape = draft.shapes.front();
  TransferGroup group = draft.group;
  group.kv_count = shape.kv_count;
  group.heads = shape.heads;
  group.tokens_per_block = shape.tokens_per_block;
  group.pages_per_block = shape.pages_per_block;
  group.blocks_per_chunk = chunk_tokens / shape.tokens_per_block;
  group.blocks_per_object = group.recurrent ? 1 : group.blocks_per_chunk;
  if (group.window_tokens) group.reach = (*group.window_tokens - 1) / chunk_tokens + 1;
  if (group.recurrent) group.reach = 1;

  KVD_ASSIGN_OR_RETURN(group.by_page,
                       MakeGeometry(draft.shapes, group.blocks_per_object, Granularity::kPage));
  if (!shape.whole_blocks_only) {
    KVD_ASSIGN_OR_RETURN(group.by_slot,
                         MakeGeometry(draft.shapes, group.blocks_per_object, Granularity::kSlot));
  }
  group.block_count = group.by_page.slot_count / group.pages_per_block;
  return group;
}

Key Fingerprint(const Layout& layout, std::span<const Draft> drafts, uint32_t chunk_tokens) {
  Hasher hasher;
  hasher.Add("kvdepot layout 1").Add(chunk_tokens);
  for (const auto& [group, shapes] : drafts) {
    hasher.Add(shapes.front().signature).Add(group.window_tokens.value_or(0));
    hasher.Add(group.recurrent ? 1 : 0).Add(group.replica_of ? 1 : 0).Add(group.layers.size());
    for (const uint32_t layer : group.layers) hasher.Add(layout.layers[layer].name);
    if (group.head) hasher.Add("heads").Add(group.head->total);
  }
  return hasher.Finish();
}

}  // namespace

absl::StatusOr<Grouping> GroupLayers(const Layout& layout, uint32_t chunk_tokens) {
  KVD_RETURN_IF_ERROR(CheckNames(layout));
  KVD_ASSIGN_OR_RETURN(const std::vector<EngineGroup> engine_groups, EngineGroupsOf(layout));
  KVD_ASSIGN_OR_RETURN(const std::vector<Draft> drafts, SortLayers(layout, engine_groups));

  Grouping grouping{.engine_groups = static_cast<uint32_t>(engine_groups.size())};
  KVD_ASSIGN_OR_RETURN(grouping.chunk_tokens, ChooseChunkTokens(engine_groups, chunk_tokens));
  for (const Draft& draft : drafts) {
    absl::StatusOr<TransferGroup> group = Finish(draft, grouping.chunk_tokens);
    if (!group.ok()) return Within(NameOf(layout, draft.group.layers.front()), group.status());
    if (group->head)
      group->head_fingerprint = Fingerprint(layout, {&draft, 1}, grouping.chunk_tokens);
    grouping.groups.push_back(*std::move(group));
  }
  grouping.fingerprint = Fingerprint(layout, drafts, grouping.chunk_tokens);
  return grouping;
}

}  // namespace kvdepot::layout
